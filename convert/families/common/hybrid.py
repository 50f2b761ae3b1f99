"""Models in which some layers are recurrent, and the others have attention."""

from typing import Any

from ...gguf.writer import Metadata
from .sizes import MAX_LAYERS, Sizes
from .windows import all_but_every

INTERVAL_KEY, RECURRENT_KEY = "full_attention_interval", "attention.recurrent_layers"
RATIOS_KEY = "attention.compress_ratios"  # the tokens in a block of each layer's indexer, or 0
USUAL_INTERVAL = 4


def recurrent_layers(sizes: Sizes) -> list[bool]:
    """Whether each layer is recurrent."""
    if (kinds := sizes.layer_kinds("layer_types", ("linear_attention", "full_attention"))) is None:
        interval = sizes.config.count("full_attention_interval", MAX_LAYERS + 1, USUAL_INTERVAL)
        return all_but_every(interval, sizes.layers)
    return [kind == "linear_attention" for kind in kinds]


def describe_layer_order(sizes: Sizes) -> Metadata:
    layers = recurrent_layers(sizes)
    interval = [*layers, False].index(False) + 1
    if layers == all_but_every(interval, sizes.layers):
        return {INTERVAL_KEY: interval}
    sizes.warn(
        "layer_types has no fixed interval, so llama.cpp's build 9222 cannot load the file. "
        "ggsmith and later builds can."
    )
    return {RECURRENT_KEY: layers}


def settle_layer_order(keys: dict[str, Any], sizes: Sizes) -> None:
    """A flag for each layer wins over the interval."""
    interval = keys.pop(INTERVAL_KEY, USUAL_INTERVAL)
    if isinstance(flags := keys.get(RECURRENT_KEY), list):
        keys[RECURRENT_KEY] = flags[: sizes.layers]
    elif isinstance(interval, int):
        keys.setdefault(RECURRENT_KEY, all_but_every(interval, sizes.layers))


def kv_heads_by_layer(sizes: Sizes, has_attention: list[bool]) -> Metadata:
    """How LFM2 and the Mamba hybrids mark their other layers."""
    if all(has_attention) or not any(has_attention):
        sizes.warn("llama.cpp cannot run a hybrid whose layers are all of one kind. ggsmith can.")
    return {"attention.head_count_kv": [sizes.kv_heads if has else 0 for has in has_attention]}
