"""Gemma 4's text model, and that of Gemma 4 Unified, which has neither per-layer embeddings nor experts."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from ..checkpoint.config import Config, Size
from ..checkpoint.tensor import Array, computed
from ..gguf.writer import Metadata
from .common.family import Description, Family
from .common.parts import TANH_GELUS, attention, feed_forward, head_norms, rms_epsilon
from .common.rope import describe_rope, kind_field
from .common.sizes import MAX_HEAD_SIZE, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, Sizes
from .common.weight import Weight, module, parameter, stack_of
from .common.windows import PATTERN_KEY, WINDOW_KEY, all_but_every, sliding_layers, window_size

USUAL_PERIOD = 6
UNROTATED = 1e30  # the divisor of a pair's frequency that keeps it still
_OF_FULL_LAYERS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_FULL_ROPE_TYPES = ("proportional", "default", "linear", "llama3")
_CACHE_MODULES = ("k_proj", "v_proj", "k_norm")


def _sliding(sizes: Sizes) -> list[bool]:
    """transformers makes the last layer a full one, whatever the config says."""
    return [*sliding_layers(sizes, all_but_every(USUAL_PERIOD, sizes.layers))[:-1], False]


def _full_layer_fields(config: Config) -> dict[str, Any]:
    """transformers now saves the heads of full layers in per_layer_config, and then reads no global_ field."""
    if "per_layer_config" not in config.fields:
        return {} if config.flag("attention_k_eq_v", False) else {"num_global_key_value_heads": None}
    by_layer, sliding = config.section("per_layer_config"), _sliding(Sizes.of(config, has_experts=False))
    usual = {name: config.get(name) for name in _OF_FULL_LAYERS}
    layers = {str(index): usual for index in range(len(sliding))}
    layers |= {key.lstrip("0") or "0": usual | by_layer.section(key).fields for key in by_layer.fields}
    full = layers[str(len(sliding) - 1)]
    if full.keys() != usual.keys() or list(layers.values()) != [usual if slides else full for slides in sliding]:
        raise config.refusal(
            "per_layer_config",
            f"GGUF cannot express that. Use a model where it sets only {' and '.join(usual)}, "
            "alike for all full_attention layers.",
        )
    return {_OF_FULL_LAYERS[name]: value for name, value in full.items()}


def _per_layer_width(config: Config) -> int:
    return config.count("hidden_size_per_layer_input", MAX_WIDTH, 0, lowest=0)


def _prepared(config: Config) -> Config:
    vocab = config.count("vocab_size", MAX_VOCAB)
    if _per_layer_width(config) and config.count("vocab_size_per_layer_input", MAX_VOCAB) < vocab:
        raise config.refusal("vocab_size_per_layer_input", f"Use a model with a row for each of its {vocab} tokens.")
    return replace(config, fields=config.fields | _full_layer_fields(config))


def _own_caches(sizes: Sizes) -> int:
    """So many layers write a cache. Each later one reads that of the last among them of its own kind."""
    return sizes.layers - sizes.config.count("num_kv_shared_layers", MAX_LAYERS, 0, lowest=0)


def _of_full_layers(sizes: Sizes) -> Sizes:
    kv_heads = sizes.config.count("num_global_key_value_heads", sizes.heads, sizes.kv_heads)
    if sizes.heads % kv_heads:
        remedy = f"Set it to a divisor of num_attention_heads, {sizes.heads}."
        raise sizes.config.refusal("num_global_key_value_heads", remedy)
    return replace(sizes, head=sizes.config.size("global_head_dim", MAX_HEAD_SIZE), kv_heads=kv_heads)


def _of_layer(sizes: Sizes, index: int) -> Sizes:
    if sizes.config.flag("use_double_wide_mlp", False) and index >= _own_caches(sizes):
        sizes = replace(sizes, hidden=Size(2 * sizes.hidden, f"2 x intermediate_size {sizes.hidden}"))
    return sizes if _sliding(sizes)[index] else _of_full_layers(sizes)


def _attention(sizes: Sizes, index: int) -> list[Weight]:
    absent: tuple[str, ...] = ()
    if index >= _own_caches(sizes):
        absent = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    elif sizes.config.flag("attention_k_eq_v", False) and not _sliding(sizes)[index]:
        absent = ("attn_v.weight",)
    return [weight for weight in (*attention(sizes), *head_norms(sizes)) if weight.target not in absent]


def _expert_width(sizes: Sizes) -> Size:
    return sizes.config.size("moe_intermediate_size", MAX_WIDTH)


def _experts(sizes: Sizes) -> list[Weight]:
    """They run beside the dense part, and each of the two has its own norms."""
    width, hidden = sizes.width, _expert_width(sizes)

    def stack(name: str, shape: tuple[int, int]) -> Weight:
        sources = (f"experts.{expert}.{name}_proj.weight" for expert in range(sizes.experts))
        return stack_of(sources, f"ffn_{name}_exps.weight", shape)

    return [
        *module("post_feedforward_layernorm_1", "post_ffw_norm_1", (width,)),
        parameter("router.scale", "ffn_gate_inp.scale", (width,)),
        *module("router.proj", "ffn_gate_inp", (sizes.experts, width)),
        *module("pre_feedforward_layernorm_2", "pre_ffw_norm_2", (width,)),
        stack("gate", (hidden, width)),
        stack("up", (hidden, width)),
        stack("down", (width, hidden)),
        parameter("router.per_expert_scale", "ffn_down_exps.scale", (sizes.experts,)),
        *module("post_feedforward_layernorm_2", "post_ffw_norm_2", (width,)),
    ]


def _per_layer_branch(sizes: Sizes) -> list[Weight]:
    if not (per_layer := _per_layer_width(sizes.config)):
        return []
    return [
        *module("per_layer_input_gate", "inp_gate", (per_layer, sizes.width)),
        *module("per_layer_projection", "proj", (sizes.width, per_layer)),
        *module("post_per_layer_input_norm", "post_norm", (sizes.width,)),
    ]


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    sizes = _of_layer(sizes, index)
    return [
        *module("input_layernorm", "attn_norm", (sizes.width,)),
        *_attention(sizes, index),
        *module("post_attention_layernorm", "post_attention_norm", (sizes.width,)),
        *module("pre_feedforward_layernorm", "ffn_norm", (sizes.width,)),
        *feed_forward(sizes),
        *(_experts(sizes) if sizes.experts else []),
        *module("post_feedforward_layernorm", "post_ffw_norm", (sizes.width,)),
        *_per_layer_branch(sizes),
        parameter("layer_scalar", "layer_output_scale.weight", (1,)),
    ]


def _per_layer_embeddings(sizes: Sizes) -> list[Weight]:
    """A row holds a token's inputs for all layers, side by side."""
    if not (per_layer := _per_layer_width(sizes.config)):
        return []
    width = Size(sizes.layers * per_layer, f"{sizes.layers} layers x hidden_size_per_layer_input {per_layer}")
    return [
        *module("model.embed_tokens_per_layer", "per_layer_token_embd", (sizes.vocab, width)),
        *module("model.per_layer_model_projection", "per_layer_model_proj", (width, sizes.width)),
        *module("model.per_layer_projection_norm", "per_layer_proj_norm", (per_layer,)),
    ]


def _unused_modules(sizes: Sizes) -> list[str]:
    """The published checkpoints have these also in the layers that read another's cache."""
    sharing = range(_own_caches(sizes), sizes.layers)
    return [f"model.layers.{index}.self_attn.{name}" for index in sharing for name in _CACHE_MODULES]


def _rope_of(sizes: Sizes, layer_type: str) -> Config:
    config = sizes.config
    beside = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    if not config.section("rope_parameters").get(layer_type):
        raise config.refusal("rope_parameters", f"Give it an object for {layer_type}.")
    return Config(config.path, beside | config.section("rope_parameters").section(layer_type).fields)


def _rope_divisors(sizes: Sizes, rope: Config) -> Array:
    """Proportional RoPE has the frequencies of a whole head, of which only the first share turns."""
    if sizes.head % 2:
        raise sizes.config.refusal("global_head_dim", "Its values are rotated in pairs; make it an even number.")
    pairs, kind = np.arange(sizes.head // 2), rope.get(kind_field(rope), "default")
    if kind not in _FULL_ROPE_TYPES:
        raise rope.refusal(kind_field(rope), f"Use a model with one of these types: {', '.join(_FULL_ROPE_TYPES)}.")
    if kind == "proportional":
        turning = int(rope.real("partial_rotary_factor", 1, highest=1) * sizes.head // 2)
        return np.where(pairs < turning, rope.real("factor", 1), UNROTATED)
    keys, tensors = describe_rope(sizes, _FULL_ROPE_TYPES, rope)
    if tensors:
        return tensors["rope_freqs.weight"].floats().ravel()
    return np.full(len(pairs), keys.get("rope.scaling.factor", 1.0))


def _rope(sizes: Sizes) -> Description:
    full, rope = _of_full_layers(sizes), _rope_of(sizes, "full_attention")
    keys: Metadata = {"rope.dimension_count": full.head, "rope.freq_base": rope.real("rope_theta")}
    keys["rope.dimension_count_swa"] = sizes.head
    if any(_sliding(sizes)):
        local, _ = describe_rope(sizes, ("default",), _rope_of(sizes, "sliding_attention"))
        keys["rope.freq_base_swa"] = local["rope.freq_base"]
    return keys, {"rope_freqs.weight": computed("the RoPE scaling", rope.path, _rope_divisors(full, rope))}


def _shared_caches(sizes: Sizes) -> Metadata:
    sliding, own = _sliding(sizes), _own_caches(sizes)
    if own < 1 or set(sliding[:own]) != set(sliding):
        raise sizes.config.refusal("num_kv_shared_layers", "Leave a layer of each kind in layer_types its own cache.")
    sources = {slides: index for index, slides in enumerate(sliding[:own])}
    if any(sources[slides] != own - (2 if slides else 1) for slides in sliding[own:]):
        logging.getLogger("ggsmith").warning(
            f"{sizes.config.path}: llama.cpp will not run this num_kv_shared_layers correctly. It takes the two layers "
            "before the shared ones to be sliding_attention and full_attention, in that order. ggsmith does not."
        )
    return {"attention.shared_kv_layers": sizes.layers - own}


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    if isinstance(counts := keys["attention.head_count_kv"], list) and len(counts) == sizes.layers:
        keys["attention.head_count_kv"] = _one_or_each(counts)


def _describe(sizes: Sizes) -> Description:
    config, full = sizes.config, _of_full_layers(sizes)
    keys, tensors = _rope(sizes)
    keys |= _shared_caches(sizes)
    layers = [_of_layer(sizes, index) for index in range(sizes.layers)]
    is_capped = config.get("final_logit_softcapping") is not None
    keys |= {
        "feed_forward_length": _one_or_each([layer.hidden for layer in layers]),
        "attention.head_count_kv": _one_or_each([layer.kv_heads for layer in layers]),
        "attention.key_length": full.head,
        "attention.value_length": full.head,
        "attention.key_length_swa": sizes.head,
        "attention.value_length_swa": sizes.head,
        WINDOW_KEY: window_size(sizes),
        PATTERN_KEY: _sliding(sizes),
        "embedding_length_per_layer_input": _per_layer_width(config),
        # Without the key, llama.cpp caps at 30.
        "final_logit_softcapping": config.real("final_logit_softcapping") if is_capped else 0.0,
    }
    if sizes.experts:
        keys["expert_feed_forward_length"] = _expert_width(sizes)
    return rms_epsilon(sizes) | keys, tensors


_SHARED_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}

GEMMA4 = Family(
    architecture="gemma4",
    model_type="gemma4_text",
    wrapper_type="gemma4",
    wrapper_caps_logits=True,
    prepared=_prepared,
    has_per_layer_config=True,
    has_experts="enable_moe_block",
    token_tables={"model.embed_tokens_per_layer.weight": "vocab_size_per_layer_input"},
    before_layers=_per_layer_embeddings,
    layer=_layer,
    describe=_describe,
    assumed=lambda sizes: {"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0},
    settle=_settle,
    llama_cpp_has_window=True,
    has_gemma4_tokenizer=True,
    defaults={
        **_SHARED_DEFAULTS,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    },
    fixed={
        "hidden_activation": TANH_GELUS,
        "attention_bias": (False,),
        "use_bidirectional_attention": ("vision",),
        "rope_scaling": (),
    },
    aliases={"num_local_experts": "num_experts", "num_experts_per_tok": "top_k_experts"},
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    ignored=r"^(model\.)?(vision_tower|vision_embedder|embed_vision|audio_tower|embed_audio)\.",
    unused_modules=_unused_modules,
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    wrapper_type="gemma4_unified",
    has_experts=False,
    defaults={**_SHARED_DEFAULTS, "max_position_embeddings": 262144, "sliding_window": 1024},
    unread=("hidden_size_per_layer_input",),
)
