"""Qwen3 with experts in every layer."""

from .common.family import Description, Family
from .common.mixture import ALL_LAYERS_SPARSE
from .common.parts import attention, experts, head_norms, norms, rms_epsilon
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import Sizes
from .common.weight import Weight
from .common.windows import window_unknown_to_llama_cpp
from .qwen2 import QWEN2
from .qwen3 import QWEN3


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *attention(sizes), *head_norms(sizes), *experts(sizes)]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES)
    keys["expert_feed_forward_length"] = sizes.hidden
    if sizes.config.flag("use_sliding_window", False):
        keys |= window_unknown_to_llama_cpp(sizes)
    return rms_epsilon(sizes) | keys, tensors


QWEN3_MOE = Family(
    architecture="qwen3moe",
    model_type="qwen3_moe",
    has_experts=True,
    layer=_layer,
    describe=_describe,
    defaults={
        **QWEN2.defaults,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    fixed={**QWEN3.fixed, "norm_topk_prob": (True,), **ALL_LAYERS_SPARSE},
    aliases={"num_local_experts": "num_experts", "intermediate_size": "moe_intermediate_size"},
)
