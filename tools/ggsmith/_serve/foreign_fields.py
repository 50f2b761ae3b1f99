"""Fields that clients of OpenAI, llama-server, vLLM and Ollama send, and that the server does not act on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ForeignFields:
    """Those of one kind of object in a request."""

    ignored: frozenset[str] = frozenset()  # whatever their values, they ask nothing of the answer
    off: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the values with which the others ask nothing

    def __or__(self, other: "ForeignFields") -> "ForeignFields":
        off = {name: self.off.get(name, ()) + other.off.get(name, ()) for name in {*self.off, *other.off}}
        return ForeignFields(self.ignored | other.ignored, off)

    def asks_nothing(self, name: str, value: Any) -> bool:
        """False is not 0 here: `logprobs` tells them apart."""
        return name in self.ignored or any(
            value == off and isinstance(value, bool) == isinstance(off, bool) for off in self.off.get(name, ())
        )


def _ignored(names: str) -> ForeignFields:
    return ForeignFields(ignored=frozenset(names.split()))


def _off(names: str, *values: Any) -> ForeignFields:
    return ForeignFields(off=dict.fromkeys(names.split(), values))


_CACHE_HINTS = _ignored("cache_control prompt_cache_breakpoint")

PART = _CACHE_HINTS | _ignored("annotations citations uuid")
IMAGE_URL = _CACHE_HINTS | _ignored("format")
SCHEMA = _ignored("name description strict")  # a schema is always followed strictly
STREAM_OPTIONS = _ignored("include_obfuscation") | _off("continuous_usage_stats", False)

# Clients send a reply back with all that came with it. Its reasoning is taken from the first of these that is text.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
MESSAGE = (
    _CACHE_HINTS
    | _ignored("reasoning reasoning_details thinking thinking_blocks")
    | _ignored("annotations parsed id index status provider_specific_fields")
    | _off("function_call audio images refusal", "", [], {})
    | _off("prefix partial", False)
)

_SAMPLERS = (
    _off("typical_p typ_p tfs_z repetition_penalty length_penalty", 1)
    | _off("mirostat mirostat_mode dynatemp_range xtc_probability dry_multiplier top_a smoothing_factor", 0, False)
    | _off("top_k top_n_sigma", 0, -1)
    | _off("adaptive_target", -1)
    | _off("n_predict num_predict", -1, -2)
    # These only tune a sampler that is off.
    | _ignored("mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold adaptive_decay early_stopping")
    | _ignored("dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers penalize_nl penalize_newline")
    | _off("min_keep", 0, 1)
)

# The command line decides how the model is run. A context never shifts, so it has no tokens to keep or discard.
_RUNNING = _ignored(
    "num_ctx num_batch num_gpu main_gpu num_thread num_keep numa low_vram f16_kv use_mmap use_mlock n_keep n_discard"
)

# Ollama's object for them. Settings that the body has too are honoured only there.
OPTIONS = (
    _SAMPLERS
    | _RUNNING
    | _ignored("repeat_last_n")
    | _off("temperature top_p repeat_penalty", 1)
    | _off("min_p presence_penalty frequency_penalty", 0)
    | _off("seed", -1)
    | _off("stop", "", [])
)

BODY = (
    _SAMPLERS
    | _RUNNING
    | _CACHE_HINTS
    # Labels. One model is served, under any name.
    | _ignored("model user metadata safety_identifier request_id session_id")
    # Caching, storing, scheduling and reports of speed
    | _ignored("cache_prompt n_cache_reuse cache_salt prompt_cache_key prompt_cache_options prompt_cache_retention")
    | _ignored("store keep_alive id_slot slot_id priority service_tier prediction backend_sampling")
    | _ignored("speculative speculative.n_max speculative.n_min speculative.p_min speculative.type speculative.types")
    | _ignored("timings_per_token return_progress")
    # Tools, and media other than text
    | _ignored("parse_tool_calls")
    | _off("tool_choice", "")
    | _off("function_call", "", "none", "auto")
    | _off("tools functions documents audio moderation images image_data mm_processor_kwargs", [], {})
    | _off("web_search_options")
    | _off("modalities", [], ["text"])
    # Reasoning
    | _ignored("include_reasoning reasoning_in_content")
    | _off("reasoning_budget thinking_budget_tokens thinking_token_budget", -1)
    | _off("reasoning_effort reasoning think thinking enable_thinking", "", {})
    | _off("reasoning", {"exclude": True}, {"exclude": False})
    | _off("verbosity", "medium")
    # Other ways to constrain a reply
    | _ignored("guided_decoding_backend guided_whitespace_pattern")
    | _off("json_schema format guided_json guided_regex guided_choice guided_grammar", "", [])
    | _off("structured_outputs structural_tag grammar_triggers preserved_tokens", "", [], {})
    | _off("allowed_token_ids bad_words stop_token_ids logits_processors logit_bias response_format lora", [], {})
    | _off("min_tokens n_indent", 0)
    | _off("t_max_predict_ms t_max_prompt_ms", 0, -1)
    | _off("grammar_lazy use_beam_search", False)
    | _off("best_of", 1)
    # The prompt's form, and the reply's
    | _ignored("spaces_between_special_tokens")
    | _off("suffix system template chat_template context prompt_embeds response_fields", "", [])
    | _off("truncate_prompt_tokens prompt_logprobs")
    | _off("echo raw include_stop_str_in_output post_sampling_probs", False)
    | _off("return_tokens return_token_ids return_tokens_as_token_ids", False)
    | _off("skip_special_tokens", True)
    | _off("n_probs top_logprobs", 0)
    | _off("max_completion_tokens", -1)
)

# Each API's way to switch reasoning off, which templates know as enable_thinking.
NO_THINKING = (
    _off("think enable_thinking", False)
    | _off("reasoning_effort", "none")
    | _off("reasoning", {"effort": "none"}, {"enabled": False})
    | _off("thinking", False, {"type": "disabled"})
    | _off("reasoning_budget", 0)
)

CHAT = BODY | _off("add_special_tokens", False) | _off("prompt", "") | _off("logprobs", 0)
COMPLETION = (
    BODY
    | NO_THINKING
    | _ignored("parallel_tool_calls")
    | _off("tool_choice reasoning_format", "none", "auto")
    | _off("add_special_tokens", True)
    | _off("messages", [])
    | _off("logprobs", False)
)

# What the server has in their place
REPLACEMENTS = {
    **dict.fromkeys(("n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("json_schema", "format", "guided_json", "structured_outputs"), "response_format"),
    **dict.fromkeys(("guided_regex", "guided_choice", "guided_grammar"), "grammar"),
    **dict.fromkeys(("think", "enable_thinking"), "chat_template_kwargs"),
    "reasoning": "reasoning_effort",
    "functions": "tools",
    "function_call": "tool_choice",
    "repetition_penalty": "repeat_penalty",
    "n_probs": "logprobs",
}
