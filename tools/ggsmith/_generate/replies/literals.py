"""Reads values in the notations that models write: JSON, Python's, or one with a marker around each string."""

import json
import re
from typing import Any, NoReturn

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_BARE_KEY = r"(?<=[{,])[^{}\[\],:]+(?=:)"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPE = re.compile(r'\\x..|\\U.{8}|\\.|"', re.DOTALL)


def _as_json_escape(found: re.Match[str]) -> str:
    escape = found[0]
    if len(escape) > 2:
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    return {'"': '\\"', "\\'": "'"}.get(escape, escape)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text} is not JSON")


def read_literal(text: str, quote: str | None) -> Any:
    """Raises a ValueError."""

    def as_json(found: re.Match[str]) -> str:
        if found.lastgroup == "constant":
            return _CONSTANTS[found[0]]
        if found.lastgroup == "quoted":
            return f'"{_PYTHON_ESCAPE.sub(_as_json_escape, found[0][1:-1])}"'
        return json.dumps(found["marked"] if found.lastgroup == "marked" else found[0].strip())

    strings = f"(?P<quoted>{_QUOTED})"
    if quote:
        strings = f"{re.escape(quote)}(?P<marked>.*?){re.escape(quote)}|(?!{re.escape(quote)}){_BARE_KEY}"
    rewritten = re.sub(rf"{strings}|(?P<constant>\b(?:True|False|None)\b)", as_json, text, flags=re.DOTALL)
    try:
        return json.loads(rewritten, strict=False, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
