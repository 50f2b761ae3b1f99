"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, LoopControlExtension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Marks a control token that came from a message. A lone surrogate, so no valid text can hold it.
_FROM_MESSAGE = "\ud800"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's interface

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    extensions = [LoopControlExtension, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.now().strftime)
    return environment


def render(
    template: str, messages: Sequence[Mapping[str, str]], control_tokens: Sequence[str], **variables: Any
) -> Iterator[tuple[str, bool]]:
    """Yields the prompt as (text, is a control token). Only the template's own markup counts as control tokens."""
    any_control = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
    marked = [
        {field: re.sub(f"(?={any_control})", _FROM_MESSAGE, text) for field, text in message.items()}
        for message in messages
    ]
    variables |= {"messages": marked, "add_generation_prompt": True, "tools": None, "documents": None}
    prompt = _environment().from_string(template).render(variables)
    for index, piece in enumerate(re.split(f"(?<!{_FROM_MESSAGE})({any_control})", prompt)):
        yield piece.replace(_FROM_MESSAGE, ""), index % 2 == 1
