"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, LoopControlExtension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Marks a control token that came from a message. No valid text holds it, and it encodes as GS_PARSE_ESCAPES' byte.
_FROM_MESSAGE = "\udcff"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's interface

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def environment() -> jinja2.Environment:
    extensions = [LoopControlExtension, _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=datetime.now().strftime)
    return sandbox


def render(
    template: str, messages: Sequence[Mapping[str, str]], control_tokens: Sequence[str], **variables: Any
) -> bytes:
    """The prompt, with escapes, so that only the template's own markup counts as control tokens."""
    any_control = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
    marked = [
        {field: re.sub(f"(?={any_control})", _FROM_MESSAGE, text) for field, text in message.items()}
        for message in messages
    ]
    variables |= {"messages": marked, "add_generation_prompt": True, "tools": None, "documents": None}
    return environment().from_string(template).render(variables).encode(errors="surrogateescape")
