"""Parses JSON, and says in a user's terms what is wrong with a text that is not JSON."""

import json
import re
from pathlib import Path
from typing import Any

from ..._errors import Error

REMEDY_WEB_PAGE = "Get the file itself, with `hf download` or by a link with /resolve/ in place of /blob/."
_RESTORE = "Copy or download the file again."
# What stands where the parser stopped: a pattern, the fault, and its remedy.
_SLIPS = (
    (r"//|/\*|#", "a comment", "JSON has no comments; remove it."),
    (r"<{7}|={7}|>{7}", "a merge conflict's marker", "Resolve the conflict."),
    (r"['‘’“”]", "the wrong kind of quotation mark", 'Use plain double quotes (").'),
    (r"(True|False|None)\b", "a Python constant", "Write true, false or null."),
)
# All that is left of a text that ends within a value: nothing, or the start of a word or of a number's next part.
_UNFINISHED = re.compile(r"(|t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|[eE][-+]?)\s*")


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    rest = error.doc[error.pos :]
    if error.msg.startswith("Invalid \\uXXXX"):
        return '"' not in rest
    return error.msg.startswith("Unterminated string") or bool(_UNFINISHED.fullmatch(rest))


def _trailing_comma(error: json.JSONDecodeError) -> int | None:
    """Its position. Python 3.13 stops at the comma, and earlier versions at the bracket."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if re.match(r",\s*[]}]", rest):
        return error.pos
    return len(before) - 1 if before.endswith(",") and rest.startswith(("]", "}")) else None


def _explained(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return f"it is empty. {_RESTORE}"
    if not text.strip("\0"):
        return f"it holds only zero bytes, as after a write that was interrupted. {_RESTORE}"
    if re.match(r"<(!doctype|!--|html|head|body|\?xml)", text, re.IGNORECASE):
        return f"it is an HTML page. {REMEDY_WEB_PAGE}"
    place = f"line {error.lineno}, column {error.colno}"
    for pattern, fault, remedy in _SLIPS:
        if re.match(pattern, error.doc[error.pos :]):
            return f"it has {fault} at {place}. {remedy}"
    if not text.startswith(("{", "[")):
        return f"it starts with {text[:60]!r}. Put the JSON file in its place."
    if error.msg == "Extra data":
        return f"more text follows its last bracket, at {place}. Remove that text, or a bracket that closes too early."
    if _is_cut_short(error):
        last_line = error.doc.rstrip().count("\n") + 1
        return f"it is cut short, at line {last_line}. {_RESTORE} If you edited it, close its brackets."
    if (comma := _trailing_comma(error)) is not None:
        line = error.doc.count("\n", 0, comma) + 1
        return f"it has a trailing comma at line {line}. Remove that comma."
    if error.msg.startswith("Expecting ','"):
        return f"a comma or a closing bracket is missing before {place}. Add it."
    if error.msg.startswith("Invalid \\"):
        return f"it has a lone backslash at {place}. Write \\\\ for a backslash."
    if error.msg.startswith("Invalid control"):
        return f"a string has a raw line break or tab at {place}. Close the string, or write \\n or \\t."
    return f"it has {error.doc[error.pos : error.pos + 20]!r} at {place} ({error.msg}). Correct that line."


def _with_special_floats(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}."""
    is_tagged = len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(fields["__float__"]) if is_tagged else fields


def parse_json(content: bytes | str, origin: Path | str) -> Any:
    try:
        return json.loads(content, object_hook=_with_special_floats)
    except json.JSONDecodeError as error:
        fault = _explained(error)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        if error.reason in ("unexpected end of data", "truncated data"):
            fault = f"it is cut short, at line {line}. {_RESTORE}"
        else:
            fault = f"line {line} is not UTF-8. Save the file as UTF-8."
    except RecursionError:
        fault = "its brackets are nested too deeply. Put the JSON file in its place."
    except ValueError:  # from Python's limit on an integer's digits
        fault = "it has a number of thousands of digits. Correct that number."
    raise Error(f"{origin} is not valid JSON: {fault}")
