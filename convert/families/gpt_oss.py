"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

import logging
from functools import partial

import numpy as np

from ..checkpoint.config import Config
from ..checkpoint.mxfp4 import with_rows_changed
from ..checkpoint.rearrange import Order, reshaped, take_columns, take_rows
from ..checkpoint.tensor import Tensor, computed
from ..gguf.writer import Metadata
from .common.family import Description, Family
from .common.parts import attention, rms_epsilon
from .common.rope import describe_rope, rope_settings
from .common.sizes import MAX_CONTEXT, Sizes
from .common.weight import Weight, module, parameter
from .common.windows import PATTERN_KEY, WINDOW_KEY, all_but_every, sliding_layers, window_size

USUAL_PERIOD, USUAL_LIMIT = 2, 7.0
_LIMIT_KEY, _TRUNCATE_KEY = "swiglu_clamp_exp", "rope.scaling.yarn_truncate"
_BETAS = {"beta_fast": 32, "beta_slow": 1}
_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _every_other_row(first: int, stack: Tensor) -> Tensor:
    def halved(part: Tensor) -> Tensor:
        experts, rows, columns = part.shape
        return reshaped(take_rows(part, Order.grid(part.rows // 2, 2).part(1, first)), (experts, rows // 2, columns))

    return with_rows_changed(stack, halved)


def _every_other_column(first: int, biases: Tensor) -> Tensor:
    return take_columns(biases, Order.grid(biases.row_size // 2, 2).part(1, first))


def _experts(sizes: Sizes) -> list[Weight]:
    """The gate has the even outputs of gate_up_proj, and the up matrix the odd ones."""
    count, width, hidden = sizes.experts, sizes.width, sizes.hidden
    weights = module("mlp.router", "ffn_gate_inp", (count, width), bias=True)
    for first, name in enumerate(("ffn_gate_exps", "ffn_up_exps")):
        rows, columns = partial(_every_other_row, first), partial(_every_other_column, first)
        weights.append(parameter("mlp.experts.gate_up_proj", f"{name}.weight", (count, 2 * hidden, width), rows))
        weights.append(parameter("mlp.experts.gate_up_proj_bias", f"{name}.bias", (count, 2 * hidden), columns))
    weights.append(parameter("mlp.experts.down_proj", "ffn_down_exps.weight", (count, width, hidden)))
    weights.append(parameter("mlp.experts.down_proj_bias", "ffn_down_exps.bias", (count, width)))
    return weights


def _attention(sizes: Sizes) -> list[Weight]:
    """llama.cpp requires the biases, so a model without them gets zeros."""
    weights = attention(sizes, qkv_bias=True, output_bias=True)
    if sizes.config.flag("attention_bias", True):
        return weights

    def zeros_for(bias: Weight) -> Weight:
        zeros = computed(bias.target, sizes.config.path, np.zeros(bias.sources[0].shape))
        return Weight(bias.target, (), lambda _: zeros)

    return [zeros_for(weight) if weight.target.endswith(".bias") else weight for weight in weights]


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *module("input_layernorm", "attn_norm", (sizes.width,)),
        *_attention(sizes),
        parameter("self_attn.sinks", "attn_sinks.weight", (sizes.heads,)),
        *module("post_attention_layernorm", "post_attention_norm", (sizes.width,)),
        *_experts(sizes),
    ]


def _warn(config: Config, name: str, in_llama_cpp: str) -> None:
    logging.getLogger("ggsmith").warning(
        f"{config.path}: llama.cpp will not follow {name}: it {in_llama_cpp}. ggsmith runs the file correctly."
    )


def _rope(sizes: Sizes) -> Metadata:
    config = sizes.config
    if not config.get("rope_scaling") and config.get("rope_parameters") is None:
        config = Config(config.path, config.fields | {"rope_parameters": _USUAL_ROPE})
    settings = rope_settings(config)
    rounded = Config(config.path, settings.fields | {"truncate": True})
    keys, _ = describe_rope(sizes, ("default", "linear", "yarn"), rounded)
    if keys.get("rope.scaling.type") != "yarn":
        return keys
    if not (truncates := settings.flag("truncate", True)):
        for name, usual in _BETAS.items():
            if (settings.get(name) or usual) != usual:
                raise settings.refusal(
                    name, f"GGUF cannot express that in this family. Use a model where it is {usual}."
                )
        _warn(config, "truncate, which is false", "rounds the ends of YaRN's ramp")
    return keys | {_TRUNCATE_KEY: truncates}


def _window(sizes: Sizes) -> Metadata:
    """llama.cpp aborts on a period that makes all layers alike."""
    usual = all_but_every(USUAL_PERIOD, sizes.layers)
    if not any(layers := sliding_layers(sizes, usual)):
        return {WINDOW_KEY: MAX_CONTEXT}
    keys: Metadata = {WINDOW_KEY: window_size(sizes)}
    if layers == usual:
        return keys
    if not all(layers) and layers == all_but_every(period := layers.index(False) + 1, sizes.layers):
        return keys | {PATTERN_KEY: period}
    _warn(sizes.config, "layer_types", "gives every other layer the window, in build 9222")
    return keys | {PATTERN_KEY: layers}


def _describe(sizes: Sizes) -> Description:
    keys = rms_epsilon(sizes) | _rope(sizes) | _window(sizes) | {"expert_feed_forward_length": sizes.hidden}
    if (limit := sizes.config.real("swiglu_limit")) != USUAL_LIMIT:
        _warn(sizes.config, f"swiglu_limit, which is {limit:g}", f"clamps at {USUAL_LIMIT:g}")
        keys[_LIMIT_KEY] = limit
    return keys, {}


def _assumed(sizes: Sizes) -> Metadata:
    betas = {f"rope.scaling.yarn_{name}": usual for name, usual in _BETAS.items()}
    return {PATTERN_KEY: USUAL_PERIOD, _LIMIT_KEY: USUAL_LIMIT, _TRUNCATE_KEY: False, **betas}


GPT_OSS = Family(
    architecture="gpt-oss",
    model_type="gpt_oss",
    has_experts=True,
    keeps_experts_stacked=True,
    layer=_layer,
    describe=_describe,
    assumed=_assumed,
    llama_cpp_has_window=True,
    llama_cpp_has_tie=False,
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "rope_theta": 1.5e5,
        "rms_norm_eps": 1e-5,
        "swiglu_limit": USUAL_LIMIT,
    },
    fixed={"swiglu_alpha": (1.702,)},
    aliases={"num_local_experts": "num_experts"},
    transposed=r"\.experts\.(gate_up|down)_proj$",
)
