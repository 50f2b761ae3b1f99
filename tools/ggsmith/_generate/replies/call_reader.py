"""Reads calls in any syntax as they arrive, and gives their arguments as JSON."""

import contextlib
import json
import secrets
import string
from collections.abc import Callable, Mapping, Sequence

from .cursor import ANY, Cursor, Pattern, Reading, pattern
from .deltas import CallDelta
from .formats import KEY, NAME, CallSyntax, Pairs
from .literals import read_literal
from .tools import TYPES, Tool, type_of

_OPENERS, _CLOSERS, _QUOTES = "{[", "}]", "\"'"


def _new_id() -> str:
    """Mistral's templates take only this form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _dumped(value: object) -> str:
    """A lone surrogate, which only an escape can have made, stays one."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


class CallReader:
    """The grammar keeps a reply to the syntax. Should one stray from it all the same, the rest is left unread."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Tool]) -> None:
        self._syntax, self._tools, self._cursor = syntax, tools, Cursor()
        self._deltas: list[CallDelta] = []
        self.count = 0
        self._reading = self._calls()

    def read(self, text: str, is_last: bool) -> list[CallDelta]:
        self._cursor.text += text
        self._cursor.is_over = is_last
        with contextlib.suppress(EOFError):
            next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _emit(self, arguments: str) -> None:
        if not self._deltas:
            self._deltas.append(CallDelta(self.count - 1))
        self._deltas[-1].arguments += arguments

    def _expect(self, patterns: Sequence[Pattern]) -> Reading[int]:
        which = yield from self._cursor.take(patterns)
        if which is None:
            raise EOFError
        return which

    def _word(self, followers: Sequence[Pattern]) -> Reading[tuple[str, int]]:
        """A name or a key, and which pattern came after it."""
        pieces: list[str] = []
        yield from self._cursor.until(followers, pieces.append)
        return "".join(pieces).strip(), (yield from self._expect(followers))

    def _calls(self) -> Reading[None]:
        syntax, pairs = self._syntax, self._syntax.pairs
        heads = [pattern(head if pairs else head + "{") for head in syntax.heads]
        if_empty = (
            [pattern(text) for text in (pairs.closing_if_empty, pairs.next_call_if_empty) if text] if pairs else []
        )
        endings = [pattern(text) for text in (syntax.closing, syntax.next_call) if text is not None]
        yield from self._expect([pattern(syntax.opening.lstrip())])
        has_more = True
        while has_more:
            name, which = yield from self._word(heads + if_empty)
            self._deltas.append(CallDelta(self.count, _new_id(), name))
            self.count += 1
            if which >= len(heads):
                self._emit("{}")
                has_more = which > len(heads)
            elif pairs:
                has_more = (yield from self._pairs(pairs, self._tools.get(name), endings)) > 0
            else:
                self._cursor.text = "{" + self._cursor.text
                yield from self._literal(self._emit, None)
                has_more = (yield from self._expect(endings)) > 0

    def _string(self, quote: str, emit: Callable[[str], object]) -> Reading[None]:
        """The rest of one, with its closing quote."""
        ends = [pattern(quote), *([pattern("\\" + ANY)] if quote in _QUOTES else [])]
        which = 1
        while which:
            yield from self._cursor.until(ends, emit)
            which = yield from self._expect(ends)
            emit(self._cursor.taken)

    def _literal(self, emit: Callable[[str], object], quote: str | None) -> Reading[None]:
        """A string, a list or an object."""
        signs = [pattern(sign) for sign in (*_OPENERS, *_CLOSERS, *([quote] if quote else _QUOTES))]
        depth = 0
        while True:
            yield from self._cursor.until(signs, emit)
            yield from self._expect(signs)
            emit(sign := self._cursor.taken)
            if sign in _OPENERS + _CLOSERS:
                depth += 1 if sign in _OPENERS else -1
            else:
                yield from self._string(sign, emit)
            if not depth:
                return

    def _string_ends(self, pairs: Pairs) -> list[Pattern]:
        """A raw string may hold its own closing, unless the rest of the call's markup follows that."""
        syntax, key_end = self._syntax, pairs.before["number"][:1]
        following = [syntax.closing, pairs.next_key + (KEY + key_end if len(pairs.after_string) == 1 else "")]
        if syntax.next_call is not None:
            following.append(syntax.next_call + (NAME + syntax.heads[0] if len(pairs.after_string) == 1 else ""))
        return [pattern(pairs.after_string + text, is_after_string=True) for text in following]

    def _pairs(self, pairs: Pairs, tool: Tool | None, endings: list[Pattern]) -> Reading[int]:
        """Returns which of the endings came."""
        befores = list(dict.fromkeys(pairs.before.values()))
        is_raw = [pairs.has_raw_strings and text == pairs.before["string"] for text in befores]
        starts = [pattern(text, is_before_string=raw) for text, raw in zip(befores, is_raw, strict=True)]
        string_ends, followers = self._string_ends(pairs), [*endings, pattern(pairs.next_key)]
        separator = "{"
        while True:
            key, which = yield from self._word(starts)
            self._emit(f"{separator}{_dumped(key)}: ")
            types = frozenset(kind for kind, text in pairs.before.items() if text == befores[which])
            if is_raw[which] and len(types) > 1:  # only the schema tells the number 1 from the string
                types = tool.types_at(key) if tool else TYPES
            if is_raw[which] and types == {"string"}:
                self._emit('"')
                yield from self._cursor.until(string_ends, lambda text: self._emit(_dumped(text)[1:-1]))
                self._emit('"')
            else:
                yield from self._value(pairs, string_ends if is_raw[which] else None, types if is_raw[which] else TYPES)
            yield from self._expect([pattern(pairs.after_string if is_raw[which] else pairs.after)])
            if (ending := (yield from self._expect(followers))) < len(endings):
                self._emit("}")
                return ending
            separator = ", "

    def _value(self, pairs: Pairs, ends: list[Pattern] | None, types: frozenset[str]) -> Reading[None]:
        """One that must be read whole. `ends` are given if it may also be a raw string."""
        pieces: list[str] = []
        first, _ = yield from self._cursor.peek([pattern(sign) for sign in _OPENERS + _QUOTES])
        if first is not None and not (ends and "string" in types):
            yield from self._literal(pieces.append, pairs.quote)
        else:
            following = (pairs.next_key, self._syntax.next_call, self._syntax.closing)
            usual = [pattern(pairs.after + text) for text in following if text is not None]
            yield from self._cursor.until(ends or usual, pieces.append)
        text = "".join(pieces)
        try:
            value = read_literal(text, pairs.quote)
        except ValueError:
            value = text
        is_raw_string = ends and "string" in types and type_of(value) not in types - {"string"}
        self._emit(_dumped(text if is_raw_string else value))
