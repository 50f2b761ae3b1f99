"""Finds a syntax of calls by looking at sample calls in it."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .formats import ID, INDEX, KEY, NAME, TAG, CallSyntax, Pairs, shared_start
from .literals import read_literal

Call = tuple[str, dict[str, Any]]
Writer = Callable[[Sequence[Call]], str]  # gives "" for calls that it cannot write

NAMES, IDS = ("ggsmithtoolone", "ggsmithtooltwo"), ("ggsmithi1", "ggsmithi2")
KEYS = ("ggsmithkeya", "ggsmithkeyb")
_NUMBER, _STRING, _AWKWARD_STRING = 73519, "ggsmithvalue", "ggsmith \\ \n value"
_OTHER_VALUES = {"boolean": True, "null": None, "array": [_NUMBER], "object": {"k": _NUMBER}}
_SPELLINGS = {
    "boolean": "[Tt]rue",
    "null": "null|None",
    "array": rf"\[\s*{_NUMBER}\s*\]",
    "object": rf"\{{[^{{}}]*{_NUMBER}\s*\}}",
}
_COUNTER = re.compile(rf"({TAG.pattern})|\b\d\b")


def _with_holes(text: str) -> str:
    for samples, hole in ((NAMES, NAME), (KEYS, KEY), (IDS, ID)):
        text = re.sub("|".join(samples), hole, text)
    return _COUNTER.sub(lambda found: found[1] or INDEX, text)


def _cut(text: str, *patterns: str) -> list[str]:
    """The texts around the first match of each, in turn. Raises a ValueError if one is missing."""
    parts = []
    for pattern in patterns:
        before, text = re.split(pattern, text, maxsplit=1)
        parts.append(_with_holes(before))
    return [*parts, _with_holes(text)]


def _json_syntax(write: Writer, arguments: dict[str, Any], pattern: str) -> CallSyntax:
    opening, head, closing = _cut(write([(NAMES[0], arguments)]), NAMES[0], pattern)
    both = write([(name, arguments) for name in NAMES])
    if NAMES[1] not in both:
        return CallSyntax(opening, (head,), None, closing.rstrip())
    _, next_call, _, last_closing = _cut(both, pattern, NAMES[1], pattern)
    # DeepSeek's templates forget the end of the list after a single call. The models write it.
    return CallSyntax(opening, (head,), next_call, max(closing, last_closing, key=len).rstrip())


class _PairSamples:
    def __init__(self, write: Writer) -> None:
        self._write = write

    def _one(self, *values: Any) -> str:
        return self._write([(NAMES[0], dict(zip(KEYS, values, strict=False)))])

    def _before(self, kind: str) -> str | None:
        found = re.search(f"(?s){KEYS[0]}(.*)(?:{_SPELLINGS[kind]})", self._one(_OTHER_VALUES[kind]))
        return found and _with_holes(found[1])

    def _constant(self, value: bool | None, before: str) -> str:
        written = self._one(value).partition(KEYS[0] + before)[2]
        return str(value) if written.startswith(str(value)) else json.dumps(value)

    def syntax(self) -> CallSyntax:
        number = str(_NUMBER)
        opening, head, before, ending = _cut(self._one(_NUMBER), NAMES[0], KEYS[0], number)
        next_key = _cut(self._one(_NUMBER, _NUMBER), number, KEYS[1])[1]
        _, before_string, string_ending = _cut(self._one(_STRING), KEYS[0], _STRING)
        both = self._write([(name, {KEYS[0]: _NUMBER}) for name in NAMES])
        next_call = _cut(both, number, NAMES[1])[1] if NAMES[1] in both else None
        both_empty = self._write([(name, {}) for name in NAMES])
        # What ends every value is all that these share, up to the end of its last tag.
        after = "".join(shared_start(next_key, ending, next_call or ending).rpartition(">")[:2])
        befores = {kind: self._before(kind) or before for kind in _OTHER_VALUES}
        has_raw_strings = _AWKWARD_STRING in self._one(_AWKWARD_STRING)
        pairs = Pairs(
            before=befores | {"number": before, "string": before_string if has_raw_strings else before},
            after=after,
            after_string=string_ending.removesuffix(ending) + after if has_raw_strings else after,
            next_key=next_key.removeprefix(after),
            next_call_if_empty=_cut(both_empty, NAMES[0], NAMES[1])[1] if next_call is not None else "",
            closing_if_empty=_cut(self._one(), NAMES[0])[1].rstrip(),
            has_raw_strings=has_raw_strings,
            has_single_quotes=not has_raw_strings and before_string.endswith("'"),
            constants={
                value: self._constant(value, befores["null" if value is None else "boolean"])
                for value in (True, False, None)
            },
        )
        if has_raw_strings and not pairs.after_string.strip():
            raise ValueError("nothing ends a string")
        nested = self._one([_STRING]).partition(KEYS[0] + pairs.before["array"])[2]
        if read_literal("".join(nested.partition("]")[:2]), pairs.quote) != [_STRING]:
            raise ValueError("lists have a notation of their own")
        next_call = next_call and next_call.removeprefix(after)
        return CallSyntax(opening, (head,), next_call, ending.removeprefix(after).rstrip(), pairs)


def call_syntax(write: Writer) -> CallSyntax | None:
    arguments = {KEYS[0]: _STRING}
    as_json = rf'\{{\s*"{KEYS[0]}"\s*:\s*"{_STRING}"\s*\}}'
    try:
        if re.search(as_json, write([(NAMES[0], arguments)])):
            return _json_syntax(write, arguments, as_json)
        return _PairSamples(write).syntax()
    except ValueError:
        return None
