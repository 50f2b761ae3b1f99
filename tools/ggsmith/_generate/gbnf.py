"""Reads llama.cpp's GBNF into rules over bytes and tokens."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

_NAME = re.compile(r"[\w-]+")
_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_CHARACTER = re.compile(r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])|[^\\]')
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,10})\]>|<[^>]*>)")
_COUNTS = re.compile(r"\{\s*([0-9]{1,18})\s*(?:(,)\s*([0-9]{0,18})\s*)?\}")
_LARK = re.compile(r"^[ \t]*(?:%llguidance\b|start\s*:)", re.MULTILINE)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_DEEPEST_GROUP = 200
_LAST_CHARACTER = 0x10FFFF
# The characters that take 2, 3 and 4 bytes in UTF-8. The gap is the surrogates.
_MULTIBYTE = ((0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, _LAST_CHARACTER))

ByteSet = int  # bit b is set if byte b matches
Range = tuple[int, int]  # with both ends


@dataclass(frozen=True)
class Token:
    id: int
    negated: bool


@dataclass(eq=False, slots=True)
class Rule:
    alternatives: list["Alternative"] = field(default_factory=list)
    matches_empty: bool = False


Symbol = ByteSet | Token | Rule


@dataclass(eq=False, slots=True)
class Alternative:
    """A sequence of symbols, or one symbol that repeats. It matches from `least` to `most` symbols."""

    symbols: list[Symbol]
    least: int
    most: int | None


def sequence(symbols: list[Symbol]) -> Alternative:
    return Alternative(symbols, len(symbols), len(symbols))


def _byte_range(low: int, high: int) -> ByteSet:
    return (2 << high) - (1 << low)


def _encodings(low: int, high: int) -> Iterator[list[Symbol]]:
    """Splits characters of one encoded length into runs in which each byte varies independently."""
    for tail in (0x3F, 0xFFF, 0x3FFFF):
        if low | tail != high | tail and (low & tail or ~high & tail):
            middle = low | tail if low & tail else (high & ~tail) - 1
            yield from _encodings(low, middle)
            yield from _encodings(middle + 1, high)
            return
    yield [_byte_range(*ends) for ends in zip(chr(low).encode(), chr(high).encode(), strict=True)]


def _complement(ranges: list[Range]) -> Iterator[Range]:
    start = 0
    for low, high in sorted(ranges):
        if start < low:
            yield start, low - 1
        start = max(start, high + 1)
    yield start, _LAST_CHARACTER


def _mark_empty_matches(rules: list[Rule]) -> None:
    """Each alternative counts down its symbols that are not yet known to match the empty text."""
    missing: dict[Alternative, int] = {}
    users: dict[Symbol, list[tuple[Rule, Alternative]]] = defaultdict(list)
    for rule in rules:
        for alternative in rule.alternatives:
            missing[alternative] = len(alternative.symbols) if alternative.least else 0
            for symbol in alternative.symbols:
                users[symbol].append((rule, alternative))
    found = [rule for rule in rules if any(missing[alternative] == 0 for alternative in rule.alternatives)]
    while found:
        rule = found.pop()
        if not rule.matches_empty:
            rule.matches_empty = True
            for user, alternative in users[rule]:
                missing[alternative] -= 1
                if missing[alternative] == 0:
                    found.append(user)
                if len(alternative.symbols) == 1:  # empty matches can make up the count
                    alternative.least = 0


class _Parser:
    def __init__(self, text: str, token_id: Callable[[str | int], int | None]) -> None:
        self._text, self._token_id, self._at = text, token_id, 0
        self._rules: list[Rule] = []
        self._named: dict[str, Rule] = defaultdict(lambda: self._rule([]))
        self._first_uses: dict[str, int] = {}

    def _fail(self, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        rest = self._text[self._at : self._at + 20].partition("\n")[0]
        raise ValueError(f"{cause}, in line {line} " + (f"at `{rest}`" if rest else "at its end"))

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _sees(self, *texts: str) -> bool:
        return self._text.startswith(texts, self._at)

    def _take(self, text: str) -> bool:
        if found := self._sees(text):
            self._at += len(text)
        return found

    def _rule(self, alternatives: list[Alternative]) -> Rule:
        self._rules.append(Rule(alternatives))
        return self._rules[-1]

    def _character(self, closer: str) -> int:
        if self._at == len(self._text):
            self._fail(f"a closing {closer} is missing")
        written = (self._match(_CHARACTER) or self._fail("GBNF has no such escape"))[0]
        return int(written[2:], 16) if len(written) > 2 else ord(_ESCAPES.get(written[1:], written[-1]))

    def _one_of(self, ranges: list[Range]) -> Symbol:
        single_bytes, longer = 0, []
        for low, high in ranges:
            if low <= min(high, 0x7F):
                single_bytes |= _byte_range(low, min(high, 0x7F))
            for first, last in _MULTIBYTE:
                if max(low, first) <= min(high, last):
                    longer += [sequence(run) for run in _encodings(max(low, first), min(high, last))]
        return self._rule([sequence([single_bytes]), *longer]) if longer else single_bytes

    def _literal(self) -> list[Symbol]:
        symbols: list[Symbol] = []
        while not self._take('"'):
            character = self._character('"')
            if character > _LAST_CHARACTER or 0xD800 <= character <= 0xDFFF:
                symbols.append(0)  # no text has it
            else:
                symbols += [1 << byte for byte in chr(character).encode()]
        return symbols

    def _character_class(self) -> list[Symbol]:
        negated, ranges = self._take("^"), []
        if self._take("]"):  # llama.cpp reads `[]` and `[^]` as the empty text
            return []
        while not self._take("]"):
            low = self._character("]")
            high = self._character("]") if not self._sees("-]") and self._take("-") else low
            if low <= high:
                ranges.append((low, high))
        return [self._one_of(list(_complement(ranges)) if negated else ranges)]

    def _token(self) -> Token:
        found = self._match(_TOKEN) or self._fail("a token is written as <text> or <[id]>")
        token = self._token_id(int(found[3]) if found[3] else found[2])
        if token is None:
            self._at = found.start()
            self._fail("the model has no such token")
        return Token(token, negated=bool(found[1]))

    def _group(self, depth: int) -> Rule:
        if depth > _DEEPEST_GROUP:
            self._fail(f"groups are nested over {_DEEPEST_GROUP} deep")
        rule = self._rule(self._alternatives(depth))
        if not self._take(")"):
            self._fail("a closing ) is missing")
        return rule

    def _repeated(self, symbols: list[Symbol]) -> Rule:
        if self._sees("{"):
            found = self._match(_COUNTS) or self._fail("counts are written as {m}, {m,} or {m,n}")
            least = int(found[1])
            most = int(found[3]) if found[3] else None if found[2] else least
            if most is not None and most < least:
                self._at = found.start()
                self._fail("the second count is below the first")
        else:
            least, most = _OPERATORS[self._text[self._at]]
            self._at += 1
        body = symbols[0] if len(symbols) == 1 else self._rule([sequence(symbols)])
        return self._rule([Alternative([body], least, most)])

    def _element(self, depth: int) -> list[Symbol] | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return [self._one_of([(0, _LAST_CHARACTER)])]
        if self._take("("):
            return [self._group(depth + 1)]
        if self._sees("<", "!"):
            return [self._token()]
        if name := self._match(_NAME):
            self._first_uses.setdefault(name[0], name.start())
            return [self._named[name[0]]]
        return None

    def _alternatives(self, depth: int) -> list[Alternative]:
        """Outside a group, a line break ends the rule unless it follows `::=` or `|`."""
        space = _SPACE_AND_LINES if depth else _SPACE
        alternatives: list[Alternative] = []
        while not alternatives or self._take("|"):
            self._match(_SPACE_AND_LINES)
            symbols: list[Symbol] = []
            while (element := self._element(depth)) is not None:
                while self._match(space) and self._sees("{", *_OPERATORS):
                    element = [self._repeated(element)]
                symbols += element
            alternatives.append(sequence(symbols))
        return alternatives

    def root(self) -> Rule:
        while self._match(_SPACE_AND_LINES) and self._at < len(self._text):
            name = self._match(_NAME) or self._fail("a rule's name is expected")
            self._match(_SPACE)
            if not self._take("::="):
                self._fail("::= is expected")
            self._named[name[0]].alternatives = self._alternatives(0)  # the last definition counts
            if self._at < len(self._text) and not self._sees("\r", "\n"):
                self._fail("the end of the rule is expected")
        for used, position in self._first_uses.items():
            if not self._named[used].alternatives:
                self._at = position
                self._fail(f"the rule {used} is not defined")
        if "root" not in self._named:
            raise ValueError("it has no rule named root")
        _mark_empty_matches(self._rules)
        return self._named["root"]


def is_gbnf(text: str) -> bool:
    """Whatever is not clearly Lark. `start ::=` is GBNF."""
    starts_with_rule = re.match(rf"{_SPACE_AND_LINES.pattern}{_NAME.pattern}[ \t]*::=", text)
    return bool(starts_with_rule) or not _LARK.search(text)


def parse(text: str, token_id: Callable[[str | int], int | None]) -> Rule:
    """The root rule. `token_id` finds a token of the model by its text or id. A fault is a ValueError."""
    return _Parser(text, token_id).root()
