"""OLMo 2, and OLMo 3 with its windows. Their norms come after each branch."""

from dataclasses import replace
from typing import Any

from .common.family import Description, Family
from .common.parts import SWIGLU, attention, feed_forward, require_even_split, rms_epsilon, wide_norms
from .common.rope import PLAIN_ROPE_TYPES, describe_rope, layer_rope_settings
from .common.sizes import Sizes
from .common.weight import Weight, module
from .common.windows import PATTERN_KEY, all_but_every, periodic_windows, sliding_layers

USUAL_PERIOD, USUAL_BASE = 4, 5e5
_BASE_KEY, _WINDOW_BASE_KEY = "rope.freq_base", "rope.freq_base_swa"


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *attention(sizes),
        *wide_norms(sizes),
        *module("post_attention_layernorm", "post_attention_norm", (sizes.width,)),
        *feed_forward(sizes),
        *module("post_feedforward_layernorm", "post_ffw_norm", (sizes.width,)),
    ]


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES)
    return rms_epsilon(sizes) | keys, tensors


OLMO2 = Family(
    architecture="olmo2",
    model_type="olmo2",
    layer=_layer,
    describe=_describe,
    llama_cpp_has_window=True,
    llama_cpp_has_tie=False,
    defaults={"vocab_size": 50304, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e4},
    fixed={**SWIGLU, "attention_bias": (False,)},
)


def _describe_third(sizes: Sizes) -> Description:
    """In the older layout, transformers gives rope_theta only to the full layers."""
    require_even_split(sizes)
    config, layers = sizes.config, sliding_layers(sizes, all_but_every(USUAL_PERIOD, sizes.layers))
    full = layer_rope_settings(config, "full_attention", config.get("rope_theta", USUAL_BASE))
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES, full)
    keys |= rms_epsilon(sizes)
    if not any(layers):
        return keys, tensors
    in_window, _ = describe_rope(sizes, ("default",), layer_rope_settings(config, "sliding_attention", USUAL_BASE))
    if in_window[_BASE_KEY] != keys[_BASE_KEY]:
        keys[_WINDOW_BASE_KEY] = in_window[_BASE_KEY]
        sizes.warn("the layers with a window have their own rope_theta, which llama.cpp ignores. ggsmith follows it.")
    return keys | periodic_windows(sizes, layers, USUAL_PERIOD), tensors


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    keys[_WINDOW_BASE_KEY] = keys[_WINDOW_BASE_KEY] or keys[_BASE_KEY]
    keys.pop("rope.scaling.yarn_attn_factor", None)  # llama.cpp ignores it, so the others must be right without it


OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    describe=_describe_third,
    assumed=lambda sizes: {PATTERN_KEY: USUAL_PERIOD, _WINDOW_BASE_KEY: 0},
    settle=_settle,
    defaults={**OLMO2.defaults, "rope_theta": USUAL_BASE, "sliding_window": 4096},
)
