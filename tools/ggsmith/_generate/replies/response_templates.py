"""Formats that a chat template does not show, in the form of a tokenizer's `response_template`.

That form says how to read a reply. Here it writes sample calls, whose syntax is then found as a template's is.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .call_derivation import Call, Writer

Fields = Mapping[str, Mapping[str, Any]]

RESPONSE_TEMPLATE_KEY = "tokenizer.ggsmith.response_template"

_PYTHON_CALLS = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"}
_JSON_LIST = {"content": "json", "transform_each": True}

# By a text that the chat template holds. These list the tools, or ask for reasoning, and leave the reply to the model.
_KNOWN: dict[str, Fields] = {
    "</think>": {"reasoning_content": {"open": "<think>", "close": "</think>"}},
    "<think>": {"reasoning_content": {"open": "<think>", "close": "</think>"}},
    "[THINK]": {"reasoning_content": {"open": "[THINK]", "close": "[/THINK]"}},
    "<tool_call>": {"tool_calls": {"open": "<tool_call>\n", "close": "\n</tool_call>", "content": "json"}},  # SmolLM3
    "List of tools:": {"tool_calls": _PYTHON_CALLS},  # LFM2
    "<|tool_call|>": {"tool_calls": {"open": "<|tool_call|>", **_JSON_LIST}},  # Granite 3
    "<|/tool|>": {"tool_calls": {"open": "<|tool_call|>", "close": "<|/tool_call|>", **_JSON_LIST}},  # Phi-4-mini
}

_GROUP = re.compile(r"\(\?P<(\w+)>(?:\\.|\[[^]]*\]|[^()\\])*\)")
_PIECE = re.compile(rf"{_GROUP.pattern}|\\s[*+]|\\?.[?]?", re.DOTALL)


def known_fields(source: str) -> Fields:
    return {name: field for clue, known in _KNOWN.items() if clue in source for name, field in known.items()}


def given_fields(response_template: str | None) -> Fields:
    """One that is malformed counts as absent."""
    names = {"thinking": "reasoning_content", "reasoning": "reasoning_content"}
    try:
        given = json.loads(response_template or "{}").get("fields", {})
        return {names.get(name, name): dict(field) for name, field in given.items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}


def _example(pattern: str, groups: Mapping[str, str]) -> str:
    """A text that a pattern of literals, white space and named groups matches."""

    def spelled(found: re.Match[str]) -> str:
        piece = found[0]
        if found[1]:
            return groups[found[1]]
        if piece == "\\s*" or (piece.endswith("?") and piece != "\\?"):
            return ""
        if piece in tuple("()[]|*+.^$") or re.fullmatch(r"\\[^\Wn]", piece):
            raise ValueError(f"{piece} is no literal")
        return {"\\s+": " ", "\\n": "\n"}.get(piece, piece[-1])

    return _PIECE.sub(spelled, pattern)


def marker(field: Mapping[str, Any], side: str, name: str = "") -> str:
    """A field's opening or its close; empty if no one text stands for it."""
    try:
        given = field.get(side) or _example(field.get(f"{side}_pattern", ""), {"name": name})
        return given if isinstance(given, str) else str(given[0])
    except (ValueError, TypeError, LookupError):
        return ""


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _marked(value: Any, quotes: Sequence[str]) -> str:
    """JSON with bare keys, and with markers around its strings."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_marked(each, quotes)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_marked(each, quotes) for each in value) + "]"
    return quotes[0] + value + quotes[1] if isinstance(value, str) else _dumped(value)


def _as_object(field: Mapping[str, Any], call: Call) -> dict[str, Any]:
    """The transform says under which keys the model writes the name and the arguments."""
    function = field.get("transform", {}).get("function")
    places = function if isinstance(function, dict) else {}
    keys = (places.get(key, key).strip("{}").removeprefix("content.") for key in ("name", "arguments"))
    return dict(zip(keys, call, strict=True))


def _body(field: Mapping[str, Any], call: Call) -> str:
    arguments, options = call[1], field.get("content_args", {})
    if field["content"] == "xml-inline":
        texts = {key: value if isinstance(value, str) else _dumped(value) for key, value in arguments.items()}
        return "".join(_example(options["tag_pattern"], {"key": key, "value": text}) for key, text in texts.items())
    if field["content"] != "json":
        raise ValueError("no writer for this content")
    if "(?P<name>" not in field.get("open_pattern", ""):
        return _dumped(_as_object(field, call))
    return _marked(arguments, options["string_delims"][0]) if options.get("string_delims") else _dumped(arguments)


def _python_call(name: str, arguments: Mapping[str, Any]) -> str:
    texts = (repr(value) if isinstance(value, bool | None) else _dumped(value) for value in arguments.values())
    return f"{name}({', '.join(map('{}={}'.format, arguments, texts))})"


def call_writer(field: Mapping[str, Any]) -> Writer:
    def wrapped(body: str, name: str = "") -> str:
        return marker(field, "open", name) + body + marker(field, "close")

    def write(calls: Sequence[Call]) -> str:
        try:
            if field["content"] == "python-call-list":
                return wrapped(f"[{', '.join(_python_call(*call) for call in calls)}]")
            if field.get("transform_each"):
                return wrapped(_dumped([_as_object(field, call) for call in calls]))
            return "\n".join(wrapped(_body(field, call), call[0]) for call in calls)
        except (ValueError, TypeError, LookupError, AttributeError):
            return ""

    return write
