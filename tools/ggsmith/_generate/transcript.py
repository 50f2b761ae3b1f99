"""Turns a reply's tokens into the text that a caller may see."""

import codecs
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Scored:
    """A token, its log-probability, and the likeliest tokens in its place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Transcript:
    """Holds back half a character, what may become a stop string, and the scores of the tokens that those are from."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop.encode() for stop in stops]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._released = b"", 0
        self._scores: deque[tuple[int, int, Scored]] = deque()  # with the token's first byte and its end
        self.is_stopped = False

    def add(self, data: bytes, scored: Scored | None) -> None:
        if scored:
            start = self._released + len(self._held)
            self._scores.append((start, start + len(data), scored))
        self._held += data
        places = [self._held.index(stop) for stop in self._stops if stop in self._held]
        if places:
            self._held = self._held[: min(places)]
            self.is_stopped = True

    def release(self, is_last: bool) -> tuple[str, list[Scored]]:
        held = self._held
        doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        end = len(held) if is_last else next(doubtful, len(held))
        self._held, self._released = held[end:], self._released + end
        scores = []
        while self._scores and (
            self._scores[0][1] <= self._released or (is_last and self._scores[0][0] < self._released)
        ):
            scores.append(self._scores.popleft()[2])
        return self._decoder.decode(held[:end], is_last), scores

    def texts_of(self, pieces: Iterable[bytes]) -> Iterator[str]:
        """It takes no piece after the one that completes a stop string."""
        for piece in pieces:
            self.add(piece, None)
            if self.is_stopped:
                break
            yield from filter(None, self.release(is_last=False)[:1])
        yield from filter(None, self.release(is_last=True)[:1])
