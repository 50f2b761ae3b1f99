"""LFM2 and LFM2.5, with or without experts. Most layers have a short convolution in place of attention."""

from dataclasses import replace

import numpy as np

from ..checkpoint.config import Config
from ..checkpoint.tensor import computed
from .common.family import Description, Family
from .common.hybrid import kv_heads_by_layer
from .common.mixture import (
    DENSE_KEY,
    NUMBERED_MATRICES,
    SIGMOID,
    assumed_routing,
    choice_biases,
    of_one_expert,
    settle_routing,
)
from .common.parts import attention, experts, feed_forward, head_norms, require_even_split, rms_epsilon
from .common.recurrent import MAX_TAPS, convolution
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import MAX_LAYERS, MAX_WIDTH, Sizes
from .common.weight import Weight, module, scaled


def _with_true_width(config: Config) -> Config:
    """As in the first Llama, the feed-forward part may be narrower than its field says."""
    width = config.count("intermediate_size", 2 * MAX_WIDTH)
    if config.flag("block_auto_adjust_ff_dim", False):
        width = 2 * width // 3
        if config.get("block_ffn_dim_multiplier") is not None:
            multiple = config.count("block_multiple_of", MAX_WIDTH)
            width = -(-int(config.real("block_ffn_dim_multiplier") * width) // multiple) * multiple
    widths = dict.fromkeys(("intermediate_size", "block_ff_dim"), width)
    return replace(config, fields=config.fields | widths | {"block_auto_adjust_ff_dim": False})


def _attention_layers(sizes: Sizes) -> list[bool]:
    if (kinds := sizes.layer_kinds("layer_types", ("conv", "full_attention"))) is not None:
        return [kind != "conv" for kind in kinds]
    if not isinstance(numbers := sizes.config.get("full_attn_idxs", list(range(sizes.layers))), list):
        raise sizes.config.refusal("full_attn_idxs", "Set it to a list of the layers with attention.")
    return [index in numbers for index in range(sizes.layers)]


def _taps(sizes: Sizes) -> int:
    return sizes.config.count("conv_L_cache", MAX_TAPS, lowest=2)


def _mixer(sizes: Sizes, index: int) -> list[Weight]:
    if _attention_layers(sizes)[index]:
        return [*attention(sizes), *head_norms(sizes)]
    return [
        *module("conv.in_proj", "shortconv.in_proj", (3 * sizes.width, sizes.width)),
        *convolution("conv.conv", "shortconv.conv", sizes.width, _taps(sizes)),
        *module("conv.out_proj", "shortconv.out_proj", (sizes.width, sizes.width)),
    ]


def _dense_layers(sizes: Sizes) -> int:
    count = sizes.config.count("num_dense_layers", MAX_LAYERS, lowest=0) if sizes.experts else sizes.layers
    return min(count, sizes.layers)


def _experts(sizes: Sizes) -> list[Weight]:
    """llama.cpp reads no scale in this family, so the last matrices take it."""
    *others, down = experts(of_one_expert(sizes))
    biases = [choice_biases(sizes, "mlp.expert_bias")] if sizes.config.flag("use_expert_bias", False) else []
    return [*others, scaled(down, sizes.config.real("routed_scaling_factor")), *biases]


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *module("operator_norm", "attn_norm", (sizes.width,)),
        *_mixer(sizes, index),
        *module("ffn_norm", "ffn_norm", (sizes.width,)),
        *(feed_forward(sizes) if index < _dense_layers(sizes) else _experts(sizes)),
    ]


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES)
    keys |= (
        rms_epsilon(sizes) | kv_heads_by_layer(sizes, _attention_layers(sizes)) | {"shortconv.l_cache": _taps(sizes)}
    )
    if not sizes.experts:
        return keys, tensors
    keys |= {DENSE_KEY: _dense_layers(sizes), "expert_gating_func": SIGMOID}
    keys["expert_feed_forward_length"] = of_one_expert(sizes).hidden
    if not sizes.config.flag("use_expert_bias", False):  # llama.cpp needs them all the same
        zeros = computed("the experts' biases", sizes.config.path, np.zeros(sizes.experts))
        tensors |= {f"blk.{index}.exp_probs_b.bias": zeros for index in range(_dense_layers(sizes), sizes.layers)}
    return keys, tensors


_DEFAULTS = {
    "vocab_size": 65536,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
_ALIASES = {"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"}

LFM2 = Family(
    architecture="lfm2",
    model_type="lfm2",
    prepared=_with_true_width,
    layer=_layer,
    after_layers=lambda sizes: module("model.embedding_norm", "token_embd_norm", (sizes.width,)),
    describe=_describe,
    defaults={
        **_DEFAULTS,
        "intermediate_size": 12288,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    },
    fixed={"conv_bias": (False,)},
    aliases={**_ALIASES, "intermediate_size": "block_ff_dim"},
    renames={
        r"\.feed_forward\.": ".mlp.",
        r"\.self_attn\.out_proj\b": ".self_attn.o_proj",
        r"\.([qk])_layernorm\b": r".\1_norm",
        **NUMBERED_MATRICES,
    },
)

LFM2_MOE = replace(
    LFM2,
    architecture="lfm2moe",
    model_type="lfm2_moe",
    has_experts=True,
    prepared=lambda config: config,
    assumed=lambda sizes: assumed_routing(0, is_normalized=True),
    settle=settle_routing,
    defaults={
        **_DEFAULTS,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "routed_scaling_factor": 1,
    },
    fixed={**LFM2.fixed, "norm_topk_prob": (True,)},
    aliases={**_ALIASES, "num_local_experts": "num_experts"},
)
