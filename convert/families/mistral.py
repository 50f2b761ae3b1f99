"""Mistral, which GGUF counts as `llama`."""

from dataclasses import replace

from .common.parts import SWIGLU, attention, feed_forward, norms
from .common.sizes import Sizes
from .common.weight import Weight
from .llama import LLAMA


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *attention(sizes, permute=True), *feed_forward(sizes)]


MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    layer=_layer,
    defaults={**LLAMA.defaults, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    fixed={**SWIGLU, "layer_types": ()},  # with them, transformers loads another family
)
