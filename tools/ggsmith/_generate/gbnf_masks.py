"""Finds the tokens that a GBNF grammar allows next."""

import copy

import numpy as np
from numpy.typing import NDArray

from .gbnf import parse
from .gbnf_automaton import DEAD, Automaton, State, awaited_tokens, is_complete
from .vocabulary import Vocabulary

# In Earley items. A step of JSON's grammar takes a few thousand when it is first met, and then none.
_WORK_OF_A_STEP = 2_000_000
_WORK_REMEMBERED = 500_000
_MASKS_REMEMBERED = 256


class TokenTrie:
    """The tokens that are text, by their bytes. Node 0 is the root, and a node's children are consecutive."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        special = vocabulary.controls | vocabulary.ends
        self.texts = [b"" if id_ in special else text for id_, text in enumerate(vocabulary.tokens)]
        self._ids = {text: id_ for id_, text in enumerate(vocabulary.tokens)}
        self._ids |= {vocabulary.tokens[id_]: id_ for id_ in special}
        lengths = np.array([len(text) for text in self.texts])
        joined, starts = np.frombuffer(b"".join(self.texts), np.uint8), np.cumsum(lengths) - lengths
        self._nodes = np.zeros(len(lengths), np.intp)  # where each token ends
        levels, count, longer = [np.zeros(1, np.intp)], 1, np.arange(len(lengths))
        for depth in range(lengths.max()):
            longer = longer[lengths[longer] > depth]
            edges, places = np.unique(self._nodes[longer] * 256 + joined[starts[longer] + depth], return_inverse=True)
            self._nodes[longer] = count + places
            levels.append(edges)
            count += len(edges)
        parents, values = np.divmod(np.concatenate(levels), 256)
        self._bytes = values.astype(np.uint8)
        self._child_counts = np.bincount(parents[1:], minlength=count)
        self._children_ends = 1 + np.cumsum(self._child_counts)

    def token_id(self, name: str | int) -> int | None:
        if isinstance(name, str):
            return self._ids.get(name.encode())
        return name if name < len(self.texts) else None

    def allowed(self, automaton: Automaton, state: int) -> NDArray[np.bool_]:
        """Walks the trie a level at a time, below the nodes that are still alive."""
        alive = np.zeros(len(self._bytes), bool)
        nodes, states = np.zeros(1, np.intp), np.array([state], np.int32)
        while (counts := self._child_counts[nodes]).any():
            ends = counts.cumsum()
            nodes = (self._children_ends[nodes] - ends).repeat(counts) + np.arange(ends[-1])
            states = automaton.after_each(states.repeat(counts), self._bytes[nodes])
            living = states != DEAD
            nodes, states = nodes[living], states[living]
            alive[nodes] = True
        return alive[self._nodes]


class _Memory:
    """What the replies to one request have worked out about their grammar."""

    def __init__(self) -> None:
        self._automaton = Automaton()
        self.masks: dict[State, NDArray[np.uint8]] = {}  # a bit for each token

    def automaton_for_step(self) -> Automaton:
        if self._automaton.work > _WORK_REMEMBERED:
            self._automaton = Automaton()
        if len(self.masks) > _MASKS_REMEMBERED:
            del self.masks[next(iter(self.masks))]
        self._automaton.allow_work(_WORK_OF_A_STEP)
        return self._automaton


class GbnfMatcher:
    """Where one reply stands in a GBNF grammar. A fault is a ValueError."""

    def __init__(self, trie: TokenTrie, text: str) -> None:
        self._trie, self._memory = trie, _Memory()
        self._state = self._memory.automaton_for_step().start(parse(text, trie.token_id))
        self.allowed()

    def fork(self) -> "GbnfMatcher":
        return copy.copy(self)

    def _mask(self) -> NDArray[np.bool_]:
        automaton = self._memory.automaton_for_step()
        allowed = self._trie.allowed(automaton, automaton.number(self._state))
        for token in awaited_tokens(self._state):
            allowed |= (np.arange(len(allowed)) == token.id) != token.negated
        allowed[list(self._trie.vocabulary.ends)] = self.is_complete()
        if not allowed.any():
            raise ValueError("no token of the model can come next")
        return allowed

    def allowed(self) -> NDArray[np.bool_]:
        masks = self._memory.masks
        if self._state not in masks:
            masks[self._state] = np.packbits(self._mask())
        return np.unpackbits(masks[self._state], count=len(self._trie.texts)).view(bool)

    def _after(self, automaton: Automaton, token: int) -> State:
        text = self._trie.texts[token]
        by_text = automaton.after_text(self._state, text) if text else frozenset()
        return by_text | automaton.after_token(self._state, token)

    def accept(self, token: int) -> None:
        if token not in self._trie.vocabulary.ends:
            self._state = self._after(self._memory.automaton_for_step(), token)

    def start_with(self, text: bytes) -> bool:
        """Whether the text fits. It goes as tokens, which the grammar may name, unless tokenizing would change it."""
        automaton, tokens = self._memory.automaton_for_step(), self._trie.vocabulary.tokenize(text)
        if b"".join(self._trie.texts[token] for token in tokens) == text:
            for token in tokens:
                self._state = self._after(automaton, token)
        else:
            self._state = automaton.after_text(self._state, text)
        return bool(self._state)

    def is_complete(self) -> bool:
        return is_complete(self._state)
