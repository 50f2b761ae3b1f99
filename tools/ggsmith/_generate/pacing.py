"""Cuts a long prompt into pieces that each take a moment, since Python sees Ctrl-C only between two engine calls."""

import time
from collections.abc import Iterator, Sequence

PIECE_SECONDS = 0.5
FEWEST_TOKENS, MOST_TOKENS = 32, 512  # the engine's own batches hold 512


def _cuts_a_view(keys: Sequence[int], end: int) -> bool:
    """Both pieces would encode all of it. Pixtral has one token of text between a view's rows, and others have more
    between their views."""
    sides = ((end - 1, end), (end - 2, end), (end - 1, end + 1))
    return any(keys[before] == keys[after] < 0 for before, after in sides if before >= 0 and after < len(keys))


class Pacer:
    def __init__(self) -> None:
        self._tokens = FEWEST_TOKENS  # in a piece: as many as the last one's speed affords

    def pieces(self, keys: Sequence[int], first: int, first_end: int) -> Iterator[range]:
        """Of the tokens from `first` on, as ImagePrompt.keys has them. The first piece reaches `first_end`.

        The caller runs each before it asks for the next.
        """
        while first < len(keys):
            end = max(first + self._tokens, first_end)
            while end < len(keys) and _cuts_a_view(keys, end):
                end += 1
            if len(keys) - end < FEWEST_TOKENS:
                end = len(keys)
            start = time.perf_counter()
            yield range(first, end)
            if end - first >= FEWEST_TOKENS:
                affordable = int((end - first) * PIECE_SECONDS / (time.perf_counter() - start))
                self._tokens = min(max(affordable - affordable % FEWEST_TOKENS, FEWEST_TOKENS), MOST_TOKENS)
            first = end
