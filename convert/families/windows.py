"""Sliding windows."""

import logging

from ..gguf.writer import Metadata
from .sizes import Sizes

SHORTEST_CAPPED_CONTEXT = 1024


def window_size(sizes: Sizes) -> int:
    return sizes.config.count("sliding_window", 2**31 - 1)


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
    layers = layers or [True]
    if sizes.config.get("sliding_window") is None or not any(layers) or (size := window_size(sizes)) >= sizes.context:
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
    keys: Metadata = {"context_length": size, "attention.sliding_window": size}
    return keys if all(layers) else keys | {"attention.sliding_window_pattern": layers}
