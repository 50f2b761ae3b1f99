"""Recognizes a grammar byte by byte, with Earley's method, and remembers each step as a row of a table.

There is no lexer, so every way to divide a text among the rules stays open. Equal states are shared, which makes the
inside of a string, say, one state with one row.
"""

import numpy as np
from numpy.typing import NDArray

from .gbnf import Alternative, Rule, Symbol, Token, sequence

DEAD = 0  # the number of the state with no items
_UNKNOWN = -1
_END = Token(-1, negated=False)  # what follows the root
_DEEPEST_SHARING = 100  # keeps within Python's stack; frames below it are right, but not shared
_WORK_OF_A_STATE = 30  # work is counted in items, and a row of the table takes the memory of this many


class _Frame:
    """One call of a rule: the items that go on when it has matched."""

    __slots__ = ("callers",)

    def __init__(self) -> None:
        self.callers: frozenset[Item] | set[Item] = set()


Item = tuple[Alternative, int, _Frame]  # with the count of the symbols that have matched
State = frozenset[Item]  # the items that wait for a byte, a token or the end


def _next_symbol(item: Item) -> Symbol:
    symbols = item[0].symbols
    return symbols[item[1] % len(symbols)]


def _advanced(item: Item) -> Item:
    alternative, count, frame = item
    return item if alternative.most is None and count >= alternative.least else (alternative, count + 1, frame)


def is_complete(state: State) -> bool:
    return any(_next_symbol(item) is _END for item in state)


def awaited_tokens(state: State) -> set[Token]:
    return {symbol for symbol in map(_next_symbol, state) if isinstance(symbol, Token) and symbol is not _END}


class Automaton:
    """States get their numbers as they are met. A state stays valid in any automaton; its number does not."""

    def __init__(self) -> None:
        self.states: list[State] = []
        self.work = self._work_limit = 0
        self._numbers: dict[State, int] = {}
        self._closures: dict[frozenset[Item], int] = {}
        self._frames: dict[frozenset[Item], _Frame] = {}
        self._table = np.empty((64, 256), np.int32)  # [state, byte]
        self.allow_work(_WORK_OF_A_STATE)
        self.number(frozenset())

    def allow_work(self, items: int) -> None:
        """Any work beyond this much more raises a ValueError."""
        self._work_limit = self.work + items

    def _count_work(self, items: int) -> None:
        self.work += items
        if self.work > self._work_limit:
            raise ValueError("it can match the text in too many ways")

    def number(self, state: State) -> int:
        if state not in self._numbers:
            self._count_work(_WORK_OF_A_STATE)
            if len(self.states) == len(self._table):
                self._table = np.concatenate([self._table, np.empty_like(self._table)])
            self._table[len(self.states)] = _UNKNOWN
            self._numbers[state] = len(self.states)
            self.states.append(state)
        return self._numbers[state]

    def _shared(self, frame: _Frame, new: set[_Frame], shared: dict[_Frame, _Frame], depth: int = 0) -> _Frame:
        """The first frame that had these callers.

        A caller with nothing left to match gives way to its own callers, so that right recursion does not deepen.
        """
        if frame in new and depth < _DEEPEST_SHARING:
            new.remove(frame)  # left recursion leads back here
            callers: set[Item] = set()
            for alternative, count, outer in frame.callers:
                outer = self._shared(outer, new, shared, depth + 1)
                callers.update(outer.callers if count == alternative.most else [(alternative, count, outer)])
            self._count_work(len(callers))
            frame.callers = frozenset(callers)
            shared[frame] = self._frames.setdefault(frame.callers, frame)
        return shared.get(frame, frame)

    def _close(self, items: frozenset[Item]) -> int:
        """Calls the rules that the items wait for, and returns from those that have matched."""
        if items in self._closures:
            return self._closures[items]
        pending, seen, waiting = list(items), set(), []
        called: dict[Rule, _Frame] = {}
        while pending:
            item = pending.pop()
            self._count_work(1)
            if item in seen:
                continue
            seen.add(item)
            alternative, count, frame = item
            # A frame of this step has matched only the empty text, which its callers skip by themselves.
            if count >= alternative.least and isinstance(frame.callers, frozenset):
                pending += frame.callers
            if count == alternative.most:
                continue
            symbol = _next_symbol(item)
            if not isinstance(symbol, Rule):
                if symbol:
                    waiting.append(item)
                continue
            if symbol not in called:
                called[symbol] = _Frame()
                pending += [(each, 0, called[symbol]) for each in symbol.alternatives]
            called[symbol].callers |= {_advanced(item)}
            if symbol.matches_empty and len(alternative.symbols) > 1:
                pending.append(_advanced(item))
        new: set[_Frame] = set(called.values())
        shared: dict[_Frame, _Frame] = {}
        state = frozenset((each, count, self._shared(frame, new, shared)) for each, count, frame in waiting)
        for frame in new:
            frame.callers = frozenset(frame.callers)
        self._closures[items] = self.number(state)
        return self._closures[items]

    def start(self, root: Rule) -> State:
        return self.states[self._close(frozenset([(sequence([root, _END]), 0, _Frame())]))]

    def _fill(self, state: int, byte: int) -> None:
        """Fills the row for this byte, and for all that the state's items cannot tell from it."""
        alike, matching = (1 << 256) - 1, []
        self._count_work(len(self.states[state]) // 4)  # a test costs less than a step
        for item in self.states[state]:
            symbol = _next_symbol(item)
            if not isinstance(symbol, int):
                continue
            if symbol >> byte & 1:
                alike &= symbol
                matching.append(_advanced(item))
            else:
                alike &= ~symbol
        following = self._close(frozenset(matching))
        columns = np.unpackbits(np.frombuffer(alike.to_bytes(32, "little"), np.uint8), bitorder="little")
        self._table[state, columns.view(bool)] = following

    def after_each(self, states: NDArray[np.int32], values: NDArray[np.uint8]) -> NDArray[np.int32]:
        """The number of the state that follows each state with its byte."""
        cells = states * 256 + values
        following = self._table.take(cells)
        if following.min() == _UNKNOWN:
            for cell in set(cells[following == _UNKNOWN].tolist()):
                if self._table.item(cell) == _UNKNOWN:
                    self._fill(*divmod(cell, 256))
            following = self._table.take(cells)
        return following

    def after_text(self, state: State, text: bytes) -> State:
        number = self.number(state)
        for byte in text:
            if self._table.item(number, byte) == _UNKNOWN:
                self._fill(number, byte)
            number = self._table.item(number, byte)
        return self.states[number]

    def after_token(self, state: State, token: int) -> State:
        """Only by the symbols that name tokens."""
        matching = {symbol for symbol in awaited_tokens(state) if (symbol.id == token) != symbol.negated}
        return self.states[self._close(frozenset(_advanced(item) for item in state if _next_symbol(item) in matching))]
