"""The markup of a reply, as data. The parser and the grammar are both made from it.

Its texts have the template's own white space, and may hold the holes below.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

# Characters for private use. A tool's name, an argument's key, a call's id, and its number.
NAME, KEY, ID, INDEX = "\ue000", "\ue001", "\ue002", "\ue003"
HOLES = NAME + KEY + ID + INDEX

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Tags, words and other characters. Markup is cut only between these."""
    return _ATOM.findall(text)


def shared_start(*texts: str) -> str:
    shared = ""
    for first, *others in zip(*map(atoms, texts), strict=False):
        if any(other != first for other in others):
            break
        shared += first
    return shared


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, as in XML or in a Python call."""

    before: Mapping[str, str]  # by JSON type: from a key to its value
    after: str  # a value that is no string
    after_string: str
    next_key: str
    next_call_if_empty: str  # these two follow the name of a call that has no arguments
    closing_if_empty: str
    has_raw_strings: bool  # with no escapes; the others are literals of JSON or Python
    has_single_quotes: bool  # around those literals
    constants: Mapping[bool | None, str]

    @property
    def quote(self) -> str | None:
        """The marker around each string, in a notation of the model's own whose keys are bare."""
        return self.after_string if not self.after and len(self.after_string) > 1 else None


@dataclass(frozen=True)
class CallSyntax:
    """opening NAME head ARGUMENTS (next_call NAME head ARGUMENTS)* closing"""

    opening: str
    heads: tuple[str, ...]  # any one of them
    next_call: str | None  # None if a reply has only one call
    closing: str
    pairs: Pairs | None = None  # None if the arguments are one JSON object

    def texts(self) -> Iterator[str]:
        yield from (self.opening, *self.heads, self.next_call or "", self.closing)
        if pairs := self.pairs:
            yield from (*pairs.before.values(), pairs.after, pairs.after_string, pairs.next_key)


@dataclass(frozen=True)
class ReplyFormat:
    """A marker that the model does not have is empty."""

    reasoning_open: str = ""
    reasoning_close: str = ""
    content_opens: tuple[str, ...] = ()
    content_close: str = ""
    calls: tuple[CallSyntax, ...] = ()

    def texts(self) -> Iterator[str]:
        yield from (self.reasoning_open, self.reasoning_close, *self.content_opens, self.content_close)
        for syntax in self.calls:
            yield from syntax.texts()
