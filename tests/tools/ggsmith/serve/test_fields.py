"""Fields that ask nothing of the answer, unknown ones, and the log."""

import json
import re

import pytest
from openai.types.chat import ChatCompletionAssistantMessageParam, ChatCompletionContentPartTextParam
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from ggsmith._serve import bodies
from tests.support.servers import CHAT, COMPLETIONS, assistant, user

SAMPLED = {"max_tokens": 6, "seed": 1, "ignore_eos": True}
HISTORY = [user("Hello"), assistant("Hi"), user("Go on")]
HINT = {"cache_control": {"type": "ephemeral"}}

# Each client's defaults, and its words for "off".
HARMLESS = {
    "openai": {"store": True, "service_tier": "flex", "metadata": {"a": "b"}, "user": "a", "stop": "", "tools": []}
    | {"prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "a"}, "verbosity": "medium"}
    | {"functions": [], "function_call": "none", "stream_options": {"include_obfuscation": True}, "logprobs": False}
    | {"reasoning_effort": "none", "modalities": ["text"], "best_of": 1, "echo": False, "suffix": ""},
    "llama-server": {"cache_prompt": True, "id_slot": -1, "n_predict": -1, "n_keep": 0, "n_probs": 0, "min_keep": 0}
    | {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "top_n_sigma": -1, "lora": []}
    | {"dynatemp_range": 0, "dynatemp_exponent": 1, "xtc_probability": 0, "xtc_threshold": 0.1, "logit_bias": []}
    | {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1, "grammar": ""}
    | {"samplers": "edskypmxt", "timings_per_token": True, "reasoning_format": "auto", "stop": [""]},
    "vllm": {"top_k": -1, "repetition_penalty": 1.0, "length_penalty": 1.0, "use_beam_search": False, "priority": 0}
    | {"min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True, "spaces_between_special_tokens": True}
    | {"include_stop_str_in_output": False, "bad_words": [], "request_id": "a", "guided_json": None}
    | {"stream_options": {"continuous_usage_stats": False}},
    "ollama": {"keep_alive": "5m", "think": False, "format": "", "raw": False}
    | {"options": {"num_ctx": 4096, "num_predict": -1, "mirostat": 0, "tfs_z": 1}},
}


def answer(server, route, body):
    status, text = server.call(route, SAMPLED | body)
    assert status == 200, text
    return json.loads(text)["choices"], json.loads(text)["usage"]["prompt_tokens"]


@pytest.mark.parametrize("client", HARMLESS)
def test_fields_that_ask_nothing_leave_the_answer_as_it_is(quick, client):
    for route, kind, body in (
        (CHAT, bodies.ChatBody, {"messages": HISTORY}),
        (COMPLETIONS, bodies.CompletionBody, {"prompt": "It"}),
    ):
        assert answer(quick, route, body | HARMLESS[client]) == answer(quick, route, body)
        kind.parse(json.dumps(body | HARMLESS[client]).encode(), unknown := set())
        assert not unknown


def test_so_do_those_in_messages_and_their_parts(quick):
    parts = [{"type": "thinking", "thinking": "A greeting."}, {"type": "text", "text": "Hi"} | HINT]
    earlier = assistant(parts) | {"reasoning_content": "Hm.", "tool_calls": [], "annotations": [{"type": "a"}]}
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}
    want = answer(quick, CHAT, {"messages": HISTORY})
    assert answer(quick, CHAT, {"messages": [HISTORY[0] | HINT, earlier, HISTORY[2]]} | tools) == want
    all_reasoning = [HISTORY[0], assistant(None) | {"reasoning": "Hm."}, HISTORY[2]]
    empty = [HISTORY[0], assistant(""), HISTORY[2]]
    assert answer(quick, CHAT, {"messages": all_reasoning}) == answer(quick, CHAT, {"messages": empty})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (ChatParams, bodies.ChatBody),
        (CompletionParams, bodies.CompletionBody),
        (ChatCompletionAssistantMessageParam, bodies.Message),
        (ChatCompletionContentPartTextParam, bodies.TextPart),
    ],
)
def test_no_field_of_the_official_client_passes_as_unknown(theirs, ours):
    assert theirs.__annotations__.keys() <= {*ours.model_fields, *ours.foreign.ignored, *ours.foreign.off}


def test_unknown_fields_are_ignored_with_one_short_warning(quick):
    unknown = {"a\n\x1b[2J" + "é" * 9999: 1, **{f"extra_{i}": "private" for i in range(99)}}
    messages = [HISTORY[0] | {"colour": "private"}, *HISTORY[1:]]
    assert answer(quick, CHAT, {"messages": messages} | unknown) == answer(quick, CHAT, {"messages": HISTORY})
    (line,) = quick.logged("'colour'")
    assert line.startswith("warning: ") and line.endswith("and 93 more.") and "private" not in line
    assert line.isascii() and line.isprintable() and len(line) < 400


def test_each_request_gets_a_line_with_none_of_its_text(quick):
    quick.refusal("/confidential?confidential")
    quick.refusal(CHAT, {"messages": [user("confidential")], "grammar": "confidential"})
    usage = quick.chat(user("confidential " * 9), max_tokens=7, extra_body={"ignore_eos": True}).usage
    line = quick.logged(f" {usage.prompt_tokens} prompt tokens, {usage.prompt_tokens_details.cached_tokens} cached, 7")[
        -1
    ]
    assert re.fullmatch(rf"\S+ POST {CHAT} 200 [\d.]+ s, \d+ prompt tokens, \d+ cached, 7 generated", line)
    assert quick.logged("GET - 404") and quick.logged(f"POST {CHAT} 400")
    assert not any("confidential" in line for line in quick.logged(""))
