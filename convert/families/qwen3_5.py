"""Qwen3.5, which 3.6 and 3.8 are too, and Qwen3-Next: gated delta nets, with gated attention in every few layers.

All norms but the delta net's own are zero-centred.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from .common.delta_net import delta_net, describe_delta_net
from .common.family import Description, Family
from .common.hybrid import describe_layer_order, recurrent_layers, settle_layer_order
from .common.mixture import ALL_LAYERS_SPARSE, qwen_shared_expert, qwen_shared_width
from .common.parts import SWIGLU, attention, experts, feed_forward, rms_epsilon, zero_centred_norm
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sections import interleaved_sections, settle_sections
from .common.sizes import Sizes
from .common.weight import Weight, module, within


def gated_attention(sizes: Sizes) -> list[Weight]:
    """q_proj has each head's Q and then its gate, in GGUF too."""
    bias = sizes.config.flag("attention_bias", False)
    return [
        *module("self_attn.q_proj", "attn_q", (sizes.of_heads(2 * sizes.heads), sizes.width), bias),
        *(weight for weight in attention(sizes, bias, bias) if not weight.target.startswith("attn_q.")),
        *zero_centred_norm("self_attn.q_norm", "attn_q_norm", sizes.head),
        *zero_centred_norm("self_attn.k_norm", "attn_k_norm", sizes.head),
    ]


def _layer_around(sizes: Sizes, mixer: list[Weight]) -> list[Weight]:
    return [
        *zero_centred_norm("input_layernorm", "attn_norm", sizes.width),
        *mixer,
        *zero_centred_norm("post_attention_layernorm", "post_attention_norm", sizes.width),
        *([*experts(sizes), *qwen_shared_expert(sizes)] if sizes.experts else feed_forward(sizes)),
    ]


def _layer(sizes: Sizes, index: int, tiled: bool = True) -> list[Weight]:
    is_recurrent = recurrent_layers(sizes)[index]
    return _layer_around(sizes, delta_net(sizes, tiled) if is_recurrent else gated_attention(sizes))


def _mtp_layer(sizes: Sizes, index: int) -> list[Weight]:
    """GGUF repeats in each layer what the layers share."""
    return [
        *within(f"layers.{index}.", "", _layer_around(sizes, gated_attention(sizes))),
        *module("fc", "nextn.eh_proj", (sizes.width, 2 * sizes.width)),
        *zero_centred_norm("pre_fc_norm_embedding", "nextn.enorm", sizes.width),
        *zero_centred_norm("pre_fc_norm_hidden", "nextn.hnorm", sizes.width),
        *zero_centred_norm("norm", "nextn.shared_head_norm", sizes.width),
    ]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES, may_be_partial=True)
    keys |= rms_epsilon(sizes) | describe_delta_net(sizes) | describe_layer_order(sizes)
    if sizes.experts:
        keys |= {
            "expert_feed_forward_length": sizes.hidden,
            "expert_shared_feed_forward_length": qwen_shared_width(sizes),
        }
    if sizes.config.flag("attention_bias", False):
        sizes.warn("llama.cpp has no attention_bias in this family, and cannot load the file. ggsmith can.")
    return keys, tensors


def describe_with_sections(sizes: Sizes) -> Description:
    keys, tensors = _describe(sizes)
    rotated = keys["rope.dimension_count"]
    assert isinstance(rotated, int)
    return keys | interleaved_sections(sizes, rotated, (11, 11, 10)), tensors


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    settle_layer_order(keys, sizes)
    settle_sections(keys, sizes)


QWEN3_5 = Family(
    architecture="qwen35",
    model_type="qwen3_5_text",
    wrapper_type="qwen3_5",
    layer=_layer,
    after_layers=lambda sizes: zero_centred_norm("model.norm", "output_norm", sizes.width),
    mtp_layer=_mtp_layer,
    describe=describe_with_sections,
    settle=_settle,
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    fixed={**SWIGLU, "output_gate_type": ("swish", "silu")},
    renames={r"^((model|language_model)\.)+": ""},
    ignored=r"^(model\.)?(language_model\.)?visual\.|\.rotary_emb\.inv_freq$",
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    wrapper_type="qwen3_5_moe",
    has_experts=True,
    defaults={
        **QWEN3_5.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    aliases={"num_local_experts": "num_experts", "intermediate_size": "moe_intermediate_size"},
)

QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    architecture="qwen3next",
    model_type="qwen3_next",
    wrapper_type=None,
    layer=partial(_layer, tiled=False),
    llama_cpp_has_mtp=False,
    describe=_describe,
    defaults={
        **QWEN3_5_MOE.defaults,
        "vocab_size": 151936,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    },
    fixed={**SWIGLU, "norm_topk_prob": (True,), **ALL_LAYERS_SPARSE},
)
