"""Sliding windows."""

from ...gguf.writer import Metadata
from .sizes import Sizes

WINDOW_KEY, PATTERN_KEY = "attention.sliding_window", "attention.sliding_window_pattern"
SHORTEST_CAPPED_CONTEXT = 1024


def window_size(sizes: Sizes) -> int:
    return sizes.config.count("sliding_window", 2**31 - 1)


def all_but_every(period: int, layers: int) -> list[bool]:
    """For each layer: false in the last of each period."""
    return [(index + 1) % period != 0 for index in range(layers)]


def sliding_layers(sizes: Sizes, default: list[bool]) -> list[bool]:
    """Whether each layer has the window."""
    kinds = sizes.layer_kinds("layer_types", ("sliding_attention", "full_attention"))
    return default if kinds is None else [kind == "sliding_attention" for kind in kinds]


def periodic_windows(sizes: Sizes, layers: list[bool], usual_period: int) -> Metadata:
    """For families in which llama.cpp has a window in all layers but every n-th."""
    if all(layers) or not any(layers):
        sizes.warn("llama.cpp's build 9222 cannot run this family with a window in all layers or in none. ggsmith can.")
    keys: Metadata = {WINDOW_KEY: window_size(sizes)}
    if layers == all_but_every(usual_period, sizes.layers):
        return keys
    first_full = sizes.layers if all(layers) else layers.index(False)
    if layers != all_but_every(first_full + 1, sizes.layers):
        raise sizes.config.refusal(
            "layer_types", "GGUF cannot express that. Use a model where every n-th layer is full."
        )
    return keys | {PATTERN_KEY: first_full + 1}


def window_unknown_to_llama_cpp(sizes: Sizes, layers: list[bool] | None = None) -> Metadata:
    """llama.cpp attends to everything in these families. That is right up to the window, so the context ends there."""
    if layers is None:
        layers = [True] * sizes.layers
    if sizes.config.get("sliding_window") is None or not any(layers):
        return {}
    size = window_size(sizes)
    if size >= sizes.context:
        return {}
    if size < SHORTEST_CAPPED_CONTEXT:
        raise sizes.config.refusal(
            "sliding_window",
            "llama.cpp has no window in this family, and would answer wrongly past that many tokens. "
            f"Use a model with none, or with one of at least {SHORTEST_CAPPED_CONTEXT}.",
        )
    sizes.warn(
        f"llama.cpp ignores this family's sliding_window, so the file's context is {size} tokens "
        f"in place of {sizes.context}. ggsmith runs longer ones correctly, with -c."
    )
    keys: Metadata = {"context_length": size, WINDOW_KEY: size}
    if not all(layers):
        keys[PATTERN_KEY] = layers
    return keys
