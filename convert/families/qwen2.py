"""Qwen2 and Qwen2.5."""

from ..checkpoint.config import Config
from .common.family import Description, Family
from .common.parts import SWIGLU, attention, feed_forward, norms, require_even_split, rms_epsilon
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import MAX_LAYERS, Sizes
from .common.weight import Weight
from .common.windows import sliding_layers, window_unknown_to_llama_cpp


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *attention(sizes, qkv_bias=True), *feed_forward(sizes)]


def describe_qwen(sizes: Sizes, rope: Config | None = None) -> Description:
    """What the dense Qwens share. A window applies from the layer max_window_layers on."""
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES, rope)
    if sizes.config.flag("use_sliding_window", False):
        first = sizes.config.count("max_window_layers", MAX_LAYERS, lowest=0)
        layers = sliding_layers(sizes, [index >= first for index in range(sizes.layers)])
        keys |= window_unknown_to_llama_cpp(sizes, layers)
    return rms_epsilon(sizes) | keys, tensors


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    return describe_qwen(sizes)


QWEN2 = Family(
    architecture="qwen2",
    model_type="qwen2",
    layer=_layer,
    describe=_describe,
    defaults={
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    fixed=SWIGLU,
)
