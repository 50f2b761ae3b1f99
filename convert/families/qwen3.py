"""Qwen3: norms on the heads of Q and K take the place of Qwen2's biases."""

from .common.family import Family
from .common.parts import SWIGLU, attention, feed_forward, head_norms, norms
from .common.sizes import Sizes
from .common.weight import Weight
from .qwen2 import QWEN2, describe_qwen


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *attention(sizes), *head_norms(sizes), *feed_forward(sizes)]


QWEN3 = Family(
    architecture="qwen3",
    model_type="qwen3",
    layer=_layer,
    describe=describe_qwen,
    defaults={**QWEN2.defaults, "head_dim": 128},
    fixed={**SWIGLU, "attention_bias": (False,)},
)
