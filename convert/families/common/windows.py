"""Sliding windows."""

import logging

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
    if (kinds := sizes.config.get("layer_types")) is None:
        return default
    known = ("sliding_attention", "full_attention")
    if not isinstance(kinds, list) or len(kinds) != sizes.layers or not all(kind in known for kind in kinds):
        raise sizes.config.refusal("layer_types", f"Give {' or '.join(known)} for each of {sizes.layers} layers.")
    return [kind == "sliding_attention" for kind in kinds]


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
    logging.getLogger("ggsmith").warning(
        f"{sizes.config.path}: llama.cpp ignores this family's sliding_window, so the file's context is {size} tokens "
        f"in place of {sizes.context}. ggsmith runs longer ones correctly, with -c."
    )
    keys: Metadata = {"context_length": size, WINDOW_KEY: size}
    if not all(layers):
        keys[PATTERN_KEY] = layers
    return keys
