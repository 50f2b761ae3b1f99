"""Vectors and scores of texts, from an embedder or a reranker."""

import logging
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._binding.handles import ContextHandle, ModelHandle, PromptChoice
from .._errors import Error, utf8

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The library is called with about this much at a time, so that Ctrl-C is seen. It fills some tens of batches.
BYTES_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Results:
    values: "NDArray[np.float32]"  # [texts, width] of vectors, or [texts] of scores
    tokens: list[int]  # that the model read of each text, with the prompt, the query and special tokens
    dropped: list[int]  # those more that were cut off


def _encoded(what: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise Error(f"{what} is a {type(text).__name__}. Give it as text.")
    return utf8(text)


def _encoded_texts(texts: Iterable[str]) -> list[bytes]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise Error(f"the texts are one {type(texts).__name__}. Give a list of them, such as [text].")
    return [_encoded(f"text {number}", text) for number, text in enumerate(texts, 1)]


def slices(texts: Sequence[Sized], added_to_each: int, enough: int) -> Iterator[slice]:
    """There is one even for no texts, so that the library checks the other arguments."""
    first = size = 0
    for index, text in enumerate(texts):
        if size >= enough:
            yield slice(first, index)
            first, size = index, 0
        size += len(text) + added_to_each
    yield slice(first, len(texts))


def run_texts(
    model: ModelHandle, context: ContextHandle, texts: Iterable[str], query: str | None, prompt: PromptChoice
) -> Results:
    """With a query, it gives scores."""
    import numpy as np

    encoded, encoded_query = _encoded_texts(texts), None if query is None else _encoded("the query", query)
    values = np.empty((len(encoded), model.vector_width) if query is None else len(encoded), np.float32)
    counts: list[tuple[int, int]] = []
    for part in slices(encoded, len(encoded_query or b"") + 1, BYTES_AT_ONCE):
        counts += context.run_texts(encoded[part], encoded_query, prompt, values[part])
    return Results(values, [tokens for tokens, _ in counts], [dropped for _, dropped in counts])


def warn_of_cuts(path: str, results: Results) -> None:
    cut = [index for index, dropped in enumerate(results.dropped) if dropped]
    if not cut:
        return
    first, kept = cut[0], results.tokens[cut[0]]
    others = f", and so were {len(cut) - 1} more of the {len(results.tokens)}" if len(cut) > 1 else ""
    logging.getLogger("ggsmith").warning(
        f"{path}: text {first + 1} has {kept + results.dropped[first]} tokens, so it was cut to the limit of "
        f"{kept}{others}. Split long texts."
    )
