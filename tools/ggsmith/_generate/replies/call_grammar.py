"""Writes the Lark grammar of a request's calls, from their opening to the end of the reply.

llguidance's lexer is greedy, so markup goes one character to a terminal: then no choice is made too early.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llguidance import regex_to_lark

from ..grammar_trial import JSON_OPTIONS
from ..schema_strings import key_pattern
from .formats import ID, INDEX, NAME, CallSyntax, Pairs
from .tools import TYPES, Schema, Tool, listed_values, other_values, type_of, types_of

_HOLES = {ID: "/[A-Za-z0-9]/{9}", INDEX: "/[0-9]/{1,4}"}
_ANY_TEXT = "/(?s:.*)/"
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_ANY_KEY = r"/[A-Za-z0-9_.-]/{1,64}"
MOST_SPACES = 4  # before the first call
_MOST_TRACKED_KEYS = 64  # the bits of a rule's parameter
_ANCHORS = r"(?:^|(?<=[^\\][|(]))\^|(?<!\\)\$(?=$|[|)])"
_COMMA, _SPACE = '","', r"/[ \n]{1,20}/?"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "$schema"}
_ONLY_IN_JSON = {"minProperties", "maxProperties", "patternProperties", "propertyNames", "uniqueItems", "contains"}
_ONLY_IN_JSON |= {"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
_STRING_KEYWORDS = (("pattern",), ("format",), ("minLength", "maxLength"))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _plain(text: str) -> str:
    return " ".join(map(_quoted, text)) or '""'


def _markup(text: str, name: str = "") -> str:
    return " ".join(_HOLES.get(each) or _quoted(each) for each in text.replace(NAME, name)) or '""'


def _any_of(options: Iterable[str]) -> str:
    if listed := list(dict.fromkeys(options)):
        return f"({' | '.join(listed)})"
    raise ValueError("no value fits a part of it")


def _check_enforced(branch: Schema) -> None:
    if keywords := sorted(_ONLY_IN_JSON & branch.keys()):
        raise ValueError(f"{keywords[0]} cannot be enforced in this model's notation")


def _string_patterns(branch: Schema) -> list[str]:
    """Terminals, all of which a string must match."""
    groups = (
        {key: part[key] for key in keys if key in part}
        for part in (branch, *branch.get("both", []))
        for keys in _STRING_KEYWORDS
    )
    patterns = dict.fromkeys(filter(None, (key_pattern(group) for group in groups if group)))
    return [
        f"/{'' if each.startswith('^') else '(?s:.*)'}(?:{regex_to_lark(re.sub(_ANCHORS, '', each))})"
        f"{'' if each.endswith('$') else '(?s:.*)'}/"
        for each in patterns
    ]


class _Rules:
    """A rule is written once, however often it is asked for."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def named(self, key: str, body: Callable[[str], str], prefix: str = "rule", parameter: str = "") -> str:
        """`body` gets the rule's name, so that it can be recursive."""
        if key not in self._names:
            self._names[key] = name = f"{prefix}{len(self._names)}"
            self.lines.append(f"{name}{parameter}: {body(name)}")
        return self._names[key]

    def shared(self, body: str, prefix: str = "rule") -> str:
        return self.named(body, lambda _: body, prefix)


class _Arguments:
    """The rules for one tool's."""

    def __init__(self, rules: _Rules, tool: Tool) -> None:
        self._rules, self._tool = rules, tool

    def as_json(self, schema: Schema) -> str:
        known, needed = self._tool.schema["$defs"], {}
        parts = [schema, *schema.get("both", [])]
        parts = [{key: value for key, value in part.items() if key not in ("$defs", "both")} for part in parts]
        pending: list[Any] = [parts]
        while pending:
            for name in re.findall(r'"#/\$defs/(part\d+)"', json.dumps(pending.pop())):
                if name in known and name not in needed:
                    needed[name] = known[name]
                    pending.append(known[name])
        whole = (parts[0] if len(parts) == 1 else {"allOf": parts}) | {"$defs": needed, "x-guidance": JSON_OPTIONS}
        return self._rules.shared(f"%json {json.dumps(whole, allow_nan=False)}")

    def members(
        self, branch: Schema, after_key: Callable[[Any], str], separator: str, spelled: Callable[[str], str] = str
    ) -> str | None:
        """One or more, in any order, with each required key and none twice. None if there can be none."""
        _check_enforced(branch)
        required, listed = branch.get("required", []), branch.get("properties", {})
        if len(required) > _MOST_TRACKED_KEYS:
            raise ValueError(f"an object has over {_MOST_TRACKED_KEYS} required keys")
        schemas = {key: listed.get(key, other_values(branch)) for key in (*required, *listed)}
        members = [
            f"{_plain(spelled(key))} {after_key(schema)}" for key, schema in schemas.items() if schema is not False
        ]
        if other_values(branch) is not False and not listed:
            untracked = [f"{_ANY_KEY} {after_key(other_values(branch))}"]
        else:
            untracked = []
        tracked, untracked = members[:_MOST_TRACKED_KEYS], members[_MOST_TRACKED_KEYS:] + untracked
        if not members and not untracked:
            return None

        def body(name: str) -> str:
            done = f" %if is_ones([0:{len(required)}])" if required else ""
            is_left = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
            more = self._rules.named(name, lambda _: f'{separator} {name}::_{is_left} | ""{done}', parameter="::_")
            options = [f"{each} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
            return " | ".join(options + [f"{each} {more}::_" for each in untracked])

        if not tracked:
            return f"({untracked[0]} ({separator} {untracked[0]})*)"
        rule = self._rules.named(repr((members, untracked, required, separator)), body, parameter="::_")
        return self._rules.shared(f"{rule}::0")

    def json_object(self) -> str:
        """llguidance wants the keys in the schema's order, and a model that strayed from it could not go back."""
        schema = self._tool.schema
        if other_values(schema) is not False or not schema.keys() <= _PLAIN_OBJECT:
            return self.as_json(schema)

        def after_key(value: Any) -> str:
            return f'":" {_SPACE} {self.as_json(value if isinstance(value, dict) else {})}'

        members = self.members(schema, after_key, f'"," {_SPACE}', _quoted)
        return f'"{{" {_SPACE} ({members or ""} {_SPACE}){"" if schema.get("required") else "?"} "}}"'


class _PairArguments(_Arguments):
    def __init__(self, rules: _Rules, tool: Tool, syntax: CallSyntax, pairs: Pairs) -> None:
        super().__init__(rules, tool)
        self._pairs, closing = pairs, pairs.after_string.strip()
        # A lone quote ends a string only before the call's own punctuation.
        following = (pairs.next_key, syntax.closing) if len(closing) == 1 else ("",)
        self._string_ends = _any_of(_quoted(closing + text[:1]) for text in following)

    def _raw_string(self, branch: Schema) -> str:
        """With its closing, in one terminal."""
        closing, patterns = self._pairs.after_string, _string_patterns(branch)
        if (values := listed_values(branch)) is not None:
            return _any_of(_plain(value + closing) for value in values if isinstance(value, str))
        text = " & ".join([_ANY_TEXT, *patterns, f"~({_ANY_TEXT} {self._string_ends} {_ANY_TEXT})"])
        # Without patterns, the white space before the closing passes for a part of the text, and may be left out.
        return self._rules.shared(f"({text}) {_quoted(closing if patterns else closing.lstrip())}", "STRING")

    def _single_quoted(self, branch: Schema) -> str | None:
        """A string as Python prints it. One that must match a pattern takes only JSON's form."""
        if (values := listed_values(branch)) is not None:
            return _any_of(_plain(repr(value)) for value in values if isinstance(value, str))
        return None if _string_patterns(branch) else self._rules.shared(_SINGLE_QUOTED, "STRING")

    def _marked(self, schema: Any) -> str:
        """A value in the notation whose strings are between markers."""

        def body(_: str) -> str:
            branches = self._tool.branches(schema)
            return _any_of(self._literal(branch, kind) for branch in branches for kind in sorted(types_of(branch)))

        return self._rules.named(f"{self._tool.name} {json.dumps(schema)}", body)

    def _marked_list(self, branch: Schema) -> str:
        _check_enforced(branch)
        first, rest = list(map(self._marked, branch.get("prefixItems", []))), branch.get("items", True)
        least, most = max(branch.get("minItems", 0) - len(first), 0), branch.get("maxItems")
        if rest is False or (most is not None and most <= len(first)):
            return f'"[" {" ".join(f"{item} {_COMMA}" for item in first[:most]).removesuffix(_COMMA)} "]"'
        item, room = self._marked(rest), None if most is None else most - len(first)
        if first:
            return f'"[" {f" {_COMMA} ".join(first)} ("," {item}){{{least},{room or ""}}} "]"'
        more = "" if room == 1 else f'("," {item}){{{max(least - 1, 0)},{room - 1 if room else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _literal(self, branch: Schema, kind: str) -> str:
        """A value of one type, where it stands by itself."""
        pairs, values = self._pairs, listed_values(branch)
        if kind in ("boolean", "null"):
            constants = [each for each in values or (True, False, None) if type_of(each) == kind]
            return _any_of(_plain(text) for each in constants for text in (pairs.constants[each], json.dumps(each)))
        if pairs.quote and kind == "string":
            return f"{_plain(pairs.quote)} {self._raw_string(branch)}"
        if pairs.quote and kind == "array":
            return self._marked_list(branch)
        if pairs.quote and kind == "object":
            members = self.members(branch, lambda schema: f'":" {self._marked(schema)}', _COMMA)
            return f'"{{" {members or ""}{"?" if members and not branch.get("required") else ""} "}}"'
        is_whole = any("integer" in part.get("type", "") for part in (branch, *branch.get("both", [])))
        is_whole &= "number" not in branch.get("type", "")
        return self.as_json(branch | {"type": "integer" if kind == "number" and is_whole else kind})

    def after_key(self, schema: Any) -> str:
        pairs, options = self._pairs, []
        for branch in self._tool.branches(schema):
            for kind in sorted(types_of(branch) & TYPES):
                if kind == "string" and pairs.has_raw_strings:
                    options.append(f"{_markup(pairs.before[kind])} {self._raw_string(branch)}")
                    if pairs.after_string != "'":  # in Python's calls, a string that needs escapes takes JSON's form
                        continue
                if kind == "string" and pairs.has_single_quotes and (quoted := self._single_quoted(branch)):
                    options.append(f"{_markup(pairs.before[kind])} {quoted} {_markup(pairs.after)}")
                before = pairs.before["number" if kind == "string" else kind]
                options.append(f"{_markup(before)} {self._literal(branch, kind)} {_markup(pairs.after)}")
        return self._rules.shared(_any_of(options))


def _calls(rules: _Rules, syntax: CallSyntax, tools: Sequence[Tool], is_parallel: bool) -> str:
    """`rest` is the calls from the first name on."""

    def rest(rule: str) -> str:
        def ending(closing: str, next_call: str | None, name: str = "") -> str:
            may_go_on = is_parallel and syntax.next_call is not None
            further = [f"{_markup(next_call, name)} {rule}"] if may_go_on and next_call is not None else []
            return rules.shared(_any_of([_markup(closing, name), *further]))

        options, usual = [], ending(syntax.closing, syntax.next_call)
        for tool in tools:
            start = f"{_plain(tool.name)} {_any_of(_markup(head, tool.name) for head in syntax.heads)}"
            if not (pairs := syntax.pairs):
                options.append(f"{start} {_Arguments(rules, tool).json_object()} {usual}")
                continue
            arguments = _PairArguments(rules, tool, syntax, pairs)
            for branch in tool.branches(tool.schema):
                if members := arguments.members(branch, arguments.after_key, _markup(pairs.next_key)):
                    options.append(f"{start} {members} {usual}")
                if not branch.get("required"):
                    empty = ending(pairs.closing_if_empty, pairs.next_call_if_empty, tool.name)
                    options.append(f"{_plain(tool.name)} {empty}")
        return _any_of(options)

    return f"{_markup(syntax.opening.lstrip())} {rules.named(repr(syntax), rest)}"


def call_grammar(syntaxes: Sequence[CallSyntax], tools: Sequence[Tool], is_parallel: bool) -> str:
    """Raises a ValueError."""
    rules = _Rules()
    calls = _any_of(_calls(rules, syntax, tools, is_parallel) for syntax in syntaxes)
    start = f'start: (" " | "\\n"){{0,{MOST_SPACES}}} {calls} "\\n"{{0,2}}'
    # Forced text would be tokenized as plain text, and a model writes its markers as the single tokens that they are.
    return "\n".join(['%llguidance {"no_forcing": true}', start, *rules.lines, ""])
