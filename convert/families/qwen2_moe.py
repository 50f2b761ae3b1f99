"""Qwen1.5-MoE and Qwen2-MoE."""

from .common.family import Description, Family
from .common.mixture import ALL_LAYERS_SPARSE, of_one_expert, qwen_shared_expert, qwen_shared_width
from .common.parts import SWIGLU, attention, experts, norms, require_even_split, rms_epsilon
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import MAX_LAYERS, Sizes
from .common.weight import Weight
from .common.windows import sliding_layers, window_unknown_to_llama_cpp
from .qwen2 import QWEN2


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    has_bias = sizes.config.flag("qkv_bias", True)
    return [*norms(sizes), *attention(sizes, has_bias), *experts(of_one_expert(sizes)), *qwen_shared_expert(sizes)]


def _describe(sizes: Sizes) -> Description:
    """Unlike Qwen2, it has its window in every other layer before max_window_layers."""
    require_even_split(sizes)
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES)
    keys["expert_feed_forward_length"] = of_one_expert(sizes).hidden
    keys["expert_shared_feed_forward_length"] = qwen_shared_width(sizes)
    if sizes.config.flag("use_sliding_window", False):
        end = sizes.config.count("max_window_layers", MAX_LAYERS, lowest=0)
        layers = sliding_layers(sizes, [index % 2 == 0 and index < end for index in range(sizes.layers)])
        keys |= window_unknown_to_llama_cpp(sizes, layers)
    return rms_epsilon(sizes) | keys, tensors


QWEN2_MOE = Family(
    architecture="qwen2moe",
    model_type="qwen2_moe",
    has_experts=True,
    layer=_layer,
    describe=_describe,
    llama_cpp_has_tie=False,
    defaults={
        **QWEN2.defaults,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    fixed={**SWIGLU, "norm_topk_prob": (False,), **ALL_LAYERS_SPARSE},
    aliases={"num_local_experts": "num_experts"},
)
