"""The tools of a request, and what their schemas say of an argument."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._errors import Error
from ..schemas import rewritten

Schema = dict[str, Any]

MOST_TOOLS = 512
TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_MOST_BRANCHES = 256
_DEEPEST = 100
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"|([][{}])')  # outside strings
_NESTING = {"": 0, "[": 1, "{": 1, "]": -1, "}": -1}


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "null")


def _joined(first: Schema, second: Schema) -> Schema:
    """A schema for the values that both allow. Where they differ in a plain keyword, `both` has the second's too."""
    joined = second | first | {"both": [*first.get("both", []), *second.get("both", []), second]}
    if "properties" in joined:
        ours, theirs = first.get("properties", {}), second.get("properties", {})
        joined["properties"] = (
            ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs}
        )
    if "required" in joined:
        joined["required"] = list(dict.fromkeys([*first.get("required", []), *second.get("required", [])]))
    return joined


@dataclass(frozen=True)
class Tool:
    function: dict[str, Any]  # OpenAI's: its name, description and parameters

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @functools.cached_property
    def schema(self) -> Schema:
        """Raises a ValueError."""
        return rewritten({"type": "object"} | self.function["parameters"])

    def branches(self, schema: Any) -> list[Schema]:
        """Schemas with no reference or choice at the top. A value fits `schema` if it fits one of them."""
        if not isinstance(schema, dict):
            return [{}] if schema else []
        found = [{key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}]
        groups = [[part] for part in schema.get("allOf", [])] + [
            schema[key] for key in ("anyOf", "oneOf") if key in schema
        ]
        if "$ref" in schema:
            groups.append([self.schema["$defs"][schema["$ref"].rpartition("/")[2]]])
        for group in groups:
            found = [_joined(each, branch) for part in group for branch in self.branches(part) for each in found]
            if len(found) > _MOST_BRANCHES:
                raise ValueError("its parts combine in too many ways")
        return found

    def types(self, schema: Any) -> frozenset[str]:
        return frozenset(kind for branch in self.branches(schema) for kind in types_of(branch))

    def types_at(self, key: str) -> frozenset[str]:
        """Those that an argument may have."""
        schemas = (branch.get("properties", {}).get(key, other_values(branch)) for branch in self.branches(self.schema))
        return frozenset().union(*map(self.types, schemas)) or TYPES


def listed_values(branch: Schema) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else branch.get("enum")


def other_values(branch: Schema) -> Any:
    """The schema of the keys that an object does not list. False if there may be none."""
    return branch.get("additionalProperties", True)


def types_of(branch: Schema) -> frozenset[str]:
    allowed = TYPES
    for part in (branch, *branch.get("both", [])):
        if (values := listed_values(part)) is not None:
            allowed &= set(map(type_of, values))
        if named := part.get("type"):
            allowed &= {
                "number" if name == "integer" else name for name in ([named] if isinstance(named, str) else named)
            }
    return allowed


def check_json(value: Any, what: str) -> None:
    """Templates and grammars take only what JSON can hold."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        if max(itertools.accumulate(_NESTING[sign] for sign in _BRACKETS.findall(text))) > _DEEPEST:
            raise ValueError(f"it has over {_DEEPEST} levels")
        text.encode()
    except (ValueError, TypeError, RecursionError) as fault:
        raise Error(f"{what} is not plain JSON: {fault!s:.100}. Correct it.") from None


def _function_of(given: Any) -> Mapping[str, Any]:
    function = given.get("function") if isinstance(given, Mapping) and given.get("type") == "function" else None
    return function if isinstance(function, Mapping) else {}


def _tool(given: Any, number: int) -> Tool:
    function = _function_of(given)
    # Many templates fail without these.
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    filled = {key: value for key, value in function.items() if value is not None}
    filled |= {key: value for key, value in defaults.items() if not function.get(key)}
    if not (function and isinstance(filled["parameters"], dict) and isinstance(filled["description"], str)):
        raise Error(
            f'tools.{number} is no function. Give {{"type": "function", "function": {{"name": ..., '
            '"description": ..., "parameters": SCHEMA}}.'
        )
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        raise Error(f"tools.{number} is named {name!r:.140}. Use up to 128 letters, digits and signs of _-.:/")
    if filled["parameters"].get("type", "object") != "object":
        raise Error(f'the parameters of the tool {name} are no object. Give their schema the type "object".')
    check_json(filled, f"the tool {name}")
    return Tool(filled)


def read_tools(given: Sequence[Mapping[str, Any]]) -> dict[str, Tool]:
    """From OpenAI's form, by name."""
    if not isinstance(given, list | tuple) or len(given) > MOST_TOOLS:
        raise Error(f"the tools are not a list of up to {MOST_TOOLS}. Give one.")
    tools: dict[str, Tool] = {}
    for number, each in enumerate(given):
        tool = _tool(each, number)
        if tools.setdefault(tool.name, tool) is not tool:
            raise Error(f"two tools are named {tool.name}. Rename one.")
    return tools


@dataclass(frozen=True)
class ToolUse:
    listed: Mapping[str, Tool]  # in the prompt
    callable: Mapping[str, Tool]
    is_required: bool = False
    is_parallel: bool = True


def tool_use(tools: dict[str, Tool], choice: str | Mapping[str, Any], is_parallel: bool) -> ToolUse:
    """`choice` is OpenAI's tool_choice."""
    if choice == "none" or (choice == "auto" and not tools):
        return ToolUse({}, {})
    if not tools:
        raise Error("the tool choice asks for a call, but there are no tools. Give some.")
    if choice in ("auto", "required"):
        return ToolUse(tools, tools, choice == "required", is_parallel)
    allowed = choice.get("allowed_tools") if isinstance(choice, Mapping) else None
    if _function_of(choice):
        mode, named, is_parallel = "required", [choice], False
    elif isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list):
        mode, named = allowed.get("mode", "auto"), allowed["tools"]
    else:
        mode, named = "", []
    if mode not in ("auto", "required") or not named:
        raise Error(
            'the tool choice is unknown. Give "none", "auto", "required", allowed_tools, '
            'or {"type": "function", "function": {"name": ...}}.'
        )
    names = [str(_function_of(each).get("name")) for each in named]
    if unknown := [name for name in names if name not in tools]:
        raise Error(f"the tool choice names {unknown[0]!r:.140}, which is not among the tools. Choose one that is.")
    return ToolUse(tools, {name: tools[name] for name in names}, mode == "required", is_parallel)
