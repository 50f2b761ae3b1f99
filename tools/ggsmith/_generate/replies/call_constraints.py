"""Compiles the grammar of a request's calls. Tools come from everywhere, so not each schema can be enforced."""

import functools
import json
import logging
import time
from collections.abc import Sequence
from typing import Any

from ..._errors import Error
from ..grammar import COMPILE_SECONDS, Constraint, Grammars, cause_and_remedy
from .call_grammar import call_grammar
from .formats import CallSyntax
from .tools import Tool

_FAULTS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)  # a schema may be any JSON
_KEPT = ("type", "required", "enum", "const", "$ref")


def _outline(schema: Any) -> Any:
    """Only the types, keys and listed values of a schema."""
    if isinstance(schema, list):
        return list(map(_outline, schema))
    if not isinstance(schema, dict):
        return schema
    outline = {key: schema[key] for key in _KEPT if key in schema}
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        outline[key] = {name: _outline(each) for name, each in schema[key].items()}
    for key in sorted(schema.keys() & {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}):
        outline[key.replace("oneOf", "anyOf")] = _outline(schema[key])
    return outline


class CallConstraints:
    def __init__(self, grammars: Grammars, syntaxes: Sequence[CallSyntax]) -> None:
        self._grammars, self._syntaxes = grammars, syntaxes
        self._remembered = functools.lru_cache(16)(self._compile)  # a client sends the same tools with each turn

    def compile(self, tools: Sequence[Tool], is_parallel: bool) -> Constraint:
        """All requests with these tools share the result, so it is only ever forked."""
        return self._remembered(json.dumps([tool.function for tool in tools]), is_parallel)

    def _exactly(self, tools: Sequence[Tool], is_parallel: bool) -> Constraint:
        return self._grammars.compile_own(call_grammar(self._syntaxes, tools, is_parallel))

    def _compile(self, functions: str, is_parallel: bool) -> Constraint:
        tools, deadline = list(map(Tool, json.loads(functions))), time.monotonic() + COMPILE_SECONDS
        try:
            return self._exactly(tools, is_parallel)
        except _FAULTS as fault:
            enforceable = self._mended(tools, is_parallel, fault, deadline)
        try:
            return self._exactly(enforceable, is_parallel)
        except _FAULTS as fault:
            raise Error(f"the tools' schemas cannot be compiled: {cause_and_remedy(fault)}") from None

    def _enforceable(self, tools: list[Tool], is_parallel: bool, deadline: float) -> list[Tool]:
        try:
            self._exactly(tools, is_parallel)
        except _FAULTS as fault:
            return self._mended(tools, is_parallel, fault, deadline)
        return tools

    def _mended(self, tools: list[Tool], is_parallel: bool, fault: Exception, deadline: float) -> list[Tool]:
        """Bisects for those that fail, and gives each its outline, unless it is strict."""
        if len(tools) == 1 or time.monotonic() > deadline:
            return self._outlined(tools, is_parallel, fault)
        halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
        return [tool for half in halves for tool in self._enforceable(half, is_parallel, deadline)]

    def _outlined(self, tools: list[Tool], is_parallel: bool, fault: Exception) -> list[Tool]:
        if not any(tool.function.get("strict") for tool in tools):
            try:
                outlines = [
                    Tool(tool.function | {"parameters": _outline(tool.function["parameters"])}) for tool in tools
                ]
                self._exactly(outlines, is_parallel)
            except _FAULTS as deeper:
                fault = deeper
            else:
                logging.getLogger("ggsmith").warning(
                    "a tool's schema cannot be enforced in full, so its calls keep only to its types, keys and enums. "
                    'Set its "strict" to true to see why.'
                )
                return outlines
        whose = f"the tool {tools[0].name}" + (", or of a later one," if len(tools) > 1 else "")
        raise Error(f"the schema of {whose} cannot be compiled: {cause_and_remedy(fault)}")
