"""Mixtral, which GGUF counts as a `llama` with experts."""

from dataclasses import replace

from .common.mixture import NUMBERED_MATRICES
from .common.parts import attention, experts, norms
from .common.sizes import Sizes
from .common.weight import Weight
from .llama import LLAMA


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *attention(sizes, permute=True), *experts(sizes)]


MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    has_experts=True,
    unread=(),
    layer=_layer,
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    aliases={"num_local_experts": "num_experts"},
    renames={r"\.block_sparse_moe\.": ".mlp.", **NUMBERED_MATRICES},
)
