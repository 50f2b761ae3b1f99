"""Reads a text that is still arriving. A reader is a generator, which yields whenever it needs more."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from .formats import HOLES

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

ANY = "\ue004"  # a hole for one character
_PIECE = re.compile(r"\s+|.", re.DOTALL)


class Pattern(NamedTuple):
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # also matches a start of it at the end of the text


@functools.lru_cache(1024)
def pattern(text: str, is_after_string: bool = False, is_before_string: bool = False) -> Pattern:
    """Any white space matches that of `text`, except beside a raw string, to which all but its own belongs."""
    pieces, expressions = _PIECE.findall(text), []
    for at, piece in enumerate(pieces):
        if not piece.isspace():
            expressions.append("." if piece == ANY else r"[\w.:/-]+" if piece in HOLES else re.escape(piece))
        elif (is_after_string and at == 0) or (is_before_string and at == len(pieces) - 1):
            expressions += [f"{re.escape(character)}?" for character in piece]
        else:
            expressions.append(r"\s*")
    begun = "".join(rf"(?:{each}|\Z)" for each in expressions)
    return Pattern(re.compile("".join(expressions), re.DOTALL), re.compile(begun, re.DOTALL))


@functools.lru_cache(1024)
def _any_begun(patterns: tuple[Pattern, ...]) -> re.Pattern[str]:
    return re.compile("|".join(each.begun.pattern for each in patterns), re.DOTALL)


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # what has not been read
        self.is_over = False
        self.taken = ""  # the latest match

    def peek(self, patterns: Sequence[Pattern]) -> Reading[tuple[int | None, int]]:
        """The place in `patterns` of the longest that matches here, and the length of its match."""
        while not self.is_over and any(each.begun.fullmatch(self.text) for each in patterns):
            yield
        matches = [(found.end(), -at) for at, each in enumerate(patterns) if (found := each.whole.match(self.text))]
        return (-max(matches)[1], max(matches)[0]) if matches else (None, 0)

    def take(self, patterns: Sequence[Pattern]) -> Reading[int | None]:
        which, length = yield from self.peek(patterns)
        self.taken, self.text = self.text[:length], self.text[length:]
        return which

    def until(self, patterns: Sequence[Pattern], emit: Callable[[str], object]) -> Reading[int]:
        """Emits all before the first match, which it leaves unread. Raises an EOFError if there is none."""
        begun, start = _any_begun(tuple(patterns)), 0
        while True:
            found = begun.search(self.text, start)
            end = found.start() if found else len(self.text)
            if end:
                emit(self.text[:end])
                self.text = self.text[end:]
            start = 0
            if not self.text and not self.is_over:
                yield
                continue
            which, _ = yield from self.peek(patterns)
            if which is not None:
                return which
            if not self.text:
                raise EOFError
            start = 1
