"""GLM-4, as of its 0414 release, and GLM-4.5 to 4.7 with their experts."""

from dataclasses import replace

from ..checkpoint.config import Size
from .common.family import Description, Family
from .common.mixture import (
    SIGMOID,
    assumed_routing,
    deepseek_feed_forward,
    describe_deepseek_feed_forward,
    mtp_layer_numbers,
    settle_routing,
)
from .common.parts import SWIGLU, attention, head_norms, norms, rms_epsilon
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import Sizes
from .common.weight import Weight, module, within


def _attention(sizes: Sizes) -> list[Weight]:
    return attention(sizes, qkv_bias=sizes.config.flag("attention_bias", False))


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    """Its RoPE pairs are side by side already."""
    gate_and_up = Size(2 * sizes.hidden, f"2 x intermediate_size {sizes.hidden}")
    return [
        *norms(sizes),
        *_attention(sizes),
        *module("post_self_attn_layernorm", "post_attention_norm", (sizes.width,)),
        *module("mlp.gate_up_proj", "ffn_up", (gate_and_up, sizes.width)),
        *module("mlp.down_proj", "ffn_down", (sizes.width, sizes.hidden)),
        *module("post_mlp_layernorm", "post_ffw_norm", (sizes.width,)),
    ]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES, may_be_partial=True)
    return rms_epsilon(sizes) | keys, tensors


_SHARED_DEFAULTS = {
    "vocab_size": 151552,
    "max_position_embeddings": 131072,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
}

GLM4 = Family(
    architecture="glm4",
    model_type="glm4",
    layer=_layer,
    describe=_describe,
    defaults={
        **_SHARED_DEFAULTS,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
    },
    fixed=SWIGLU,
)


def _layer_with_experts(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *module("input_layernorm", "attn_norm", (sizes.width,)),
        *_attention(sizes),
        *(head_norms(sizes) if sizes.config.flag("use_qk_norm", False) else []),
        *module("post_attention_layernorm", "post_attention_norm", (sizes.width,)),
        *deepseek_feed_forward(sizes, index),
    ]


def _mtp_layer(sizes: Sizes, index: int) -> list[Weight]:
    own = [
        *_layer_with_experts(sizes, sizes.layers + index),
        *module("eh_proj", "nextn.eh_proj", (sizes.width, 2 * sizes.width)),
        *module("enorm", "nextn.enorm", (sizes.width,)),
        *module("hnorm", "nextn.hnorm", (sizes.width,)),
        *module("shared_head.norm", "nextn.shared_head_norm", (sizes.width,)),
    ]
    return within(f"layers.{index}.", "", own)


def _mtp_renames(sizes: Sizes) -> dict[str, str]:
    return {
        rf"^model\.layers\.{number}\.": f"model.mtp.layers.{number - sizes.layers}."
        for number in mtp_layer_numbers(sizes)
    }


def _describe_with_experts(sizes: Sizes) -> Description:
    keys, tensors = _describe(sizes)
    return keys | describe_deepseek_feed_forward(sizes), tensors


GLM4_MOE = replace(
    GLM4,
    architecture="glm4moe",
    model_type="glm4_moe",
    has_experts=True,
    layer=_layer_with_experts,
    mtp_layer=_mtp_layer,
    renames_for=_mtp_renames,
    ignored=r"\.layers\.\d+\.(embed_tokens|shared_head\.head)\.|\.rotary_emb\.inv_freq$",  # an MTP layer's copies
    describe=_describe_with_experts,
    assumed=lambda sizes: assumed_routing(SIGMOID, is_normalized=False),
    settle=settle_routing,
    defaults={
        **_SHARED_DEFAULTS,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
    },
    aliases={"num_local_experts": "n_routed_experts"},
)
