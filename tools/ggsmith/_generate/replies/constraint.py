"""Holds a reply's calls to their grammar, and its answer to a schema, while its reasoning stays free."""

import bisect
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..._binding.arrays import Floats
from ..._errors import Error
from ..grammar import Constraint
from ..vocabulary import Vocabulary
from .call_grammar import MOST_SPACES
from .regions import UNDECIDED, Place, Region, Span, Splitter

_Ids = NDArray[np.intp]
_SPACES = (b"\n", b"\n\n", b" ")  # that may come before a marker or an answer


class TokenIndex:
    """Finds the tokens that are text by their bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, hidden = vocabulary, vocabulary.controls | vocabulary.ends
        ids = sorted(set(range(len(vocabulary.tokens))) - hidden, key=vocabulary.tokens.__getitem__)
        self._ids, self._texts = np.array(ids, np.intp), [vocabulary.tokens[id_] for id_ in ids]

    def equal_to(self, text: bytes) -> _Ids:
        return self._ids[bisect.bisect_left(self._texts, text) : bisect.bisect_right(self._texts, text)]

    def going_beyond(self, text: bytes) -> _Ids:
        end = bisect.bisect_right(self._texts, text, key=lambda each: each[: len(text)])
        return self._ids[bisect.bisect_right(self._texts, text) : end]


class Gates:
    """The tokens that are banned until a grammar takes over. All the replies to a request share it."""

    def __init__(
        self,
        index: TokenIndex,
        splitter: Splitter,
        calls: Constraint | None,
        answer: Constraint | None,
        must_call: bool,
    ) -> None:
        self.vocabulary, self.splitter = index.vocabulary, splitter
        self.is_bound = must_call or answer is not None  # free text may not follow the reasoning
        self._index, self._calls, self._answer, self._must_call = index, calls, answer, must_call
        self._banned: dict[Place, _Ids] = {}

    def grammar_for(self, region: Region, spans: list[Span]) -> Constraint | None:
        """The one that holds in this region, after what the spans have of it."""
        grammar = {Region.CALLS: self._calls, Region.CONTENT: self._answer}.get(region)
        if not grammar:
            return None
        begun = grammar.after(b"".join(span.text for span in spans if span.region is region and not span.is_markup))
        if not begun:
            what = "a call" if region is Region.CALLS else "its schema"
            raise Error(f"the assistant's message does not start as {what} demands. Change either one.")
        return begun

    def _open_markers(self, place: Place) -> Iterator[tuple[bytes, Region]]:
        """What each marker that may still come lacks, and where it leads."""
        begun = place.pending.lstrip()
        for marker, target in self.splitter.markers[place.region].items():
            if marker.startswith(begun) and not (self._must_call and target is Region.CONTENT):
                yield marker[len(begun) :], target

    def _leading_on(self, place: Place) -> NDArray[np.bool_]:
        """The tokens that go on with a marker, with a call or with the answer."""
        size, begun = len(self.vocabulary.tokens), place.pending.lstrip()
        allowed = np.zeros(size, np.bool_)
        has_room = not begun and len(place.pending) + 2 <= MOST_SPACES
        texts, grammars = list(_SPACES if has_room else ()), []
        for rest, target in self._open_markers(place):
            if target is Region.CALLS:
                grammars = [self._calls and self._calls.after(place.pending)]
            else:
                starts = [rest[: end + 1] for end in range(len(rest))]
                texts += starts + [b" " + start for start in starts if has_room]
        if self._answer and not self._must_call and place.region in UNDECIDED:
            grammars.append(self._answer.after(begun))
        for text in texts:
            allowed[self._index.equal_to(text)] = True
        for grammar in filter(None, grammars):
            allowed |= grammar.allowed()[:size]
        return allowed

    def _find_banned(self, place: Place) -> _Ids:
        if self.is_bound and place.region in UNDECIDED:
            return np.flatnonzero(~self._leading_on(place))
        # In free text, only a token that ends a marker and goes on beyond it could break a grammar.
        rests = {rest for rest, target in self._open_markers(place) if self.is_bound or target is Region.CALLS}
        crossing = np.concatenate([np.empty(0, np.intp), *map(self._index.going_beyond, rests)])
        if len(crossing):
            crossing = crossing[~self._leading_on(place)[crossing]]
        return np.concatenate([crossing, np.fromiter(self.vocabulary.ends if self.is_bound else (), np.intp)])

    def banned(self, place: Place) -> _Ids:
        spaces = len(place.pending) - len(place.pending.lstrip())
        place = Place(place.region, place.pending[max(spaces - MOST_SPACES, 0) :])
        if place not in self._banned:
            self._banned[place] = self._find_banned(place)
        return self._banned[place]


class ReplyConstraint:
    """Where one reply stands. `grammar` is the one that has taken over, which then holds to the end."""

    def __init__(self, gates: Gates, place: Place, grammar: Constraint | None) -> None:
        self._gates, self._place, self._grammar = gates, place, grammar

    def fork(self) -> "ReplyConstraint":
        return ReplyConstraint(self._gates, self._place, self._grammar and self._grammar.fork())

    def restrict(self, logits: Floats) -> None:
        if self._grammar:
            self._grammar.restrict(logits)
        else:
            np.frombuffer(logits, np.float32)[self._gates.banned(self._place)] = -np.inf

    def accept(self, token: int) -> None:
        vocabulary = self._gates.vocabulary
        if self._grammar:
            self._grammar.accept(token)
        elif token not in vocabulary.controls and token not in vocabulary.ends:
            self._place, spans = self._gates.splitter.split(self._place, vocabulary.tokens[token])
            self._grammar = self._gates.grammar_for(self._place.region, spans)

    @property
    def is_complete(self) -> bool:
        return self._grammar.is_complete if self._grammar else not self._gates.is_bound
