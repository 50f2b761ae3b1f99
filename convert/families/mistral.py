"""Mistral, which GGUF counts as `llama`."""

from dataclasses import replace

from .common.family import Description
from .common.parts import attention, feed_forward, norms
from .common.sizes import Sizes
from .common.weight import Weight
from .common.windows import sliding_layers
from .llama import LLAMA


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *attention(sizes, permute=True), *feed_forward(sizes)]


def _describe(sizes: Sizes) -> Description:
    """transformers loads another family for a config with layer_types. The two agree if all layers are alike."""
    has_window = sizes.config.get("sliding_window") is not None
    if any(is_sliding != has_window for is_sliding in sliding_layers(sizes, default=[])):
        raise sizes.config.refusal("layer_types", "Use a model whose sliding_window is in every layer, or is null.")
    return LLAMA.describe(sizes)


MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    layer=_layer,
    describe=_describe,
    defaults={**LLAMA.defaults, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    unread=(),
)
