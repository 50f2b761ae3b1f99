"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, LoopControlExtension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ._errors import Error, utf8
from ._prompts import MARKER

# Marks a control token that came from a message. No valid text holds it, and it encodes as GS_PARSE_ESCAPES' byte.
_FROM_MESSAGE = "\udcff"
# What templates write for a picture. The engine writes all that goes around its tokens.
_PLACEHOLDERS = ("<|vision_start|><|image_pad|><|vision_end|>", "(<image>./</image>)", "<image>")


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


Message = Mapping[str, Any]


def _parts_of(message: Message) -> list[Mapping[str, Any]]:
    content = message.get("content", "")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise Error(f"a message's content is a {type(content).__name__}. Give it as text, or as a list of parts.")
    for part in parts:
        if not (isinstance(part, Mapping) and part.get("type") in ("text", "image") and part["type"] in part):
            raise Error(
                'a message has an unknown part. Give {"type": "text", "text": ...} or {"type": "image", "image": ...}.'
            )
    return list(parts)


def images_in(messages: Sequence[Message]) -> list[Any]:
    """Also refuses a message whose text is not text."""
    for message in messages:
        texts = [
            *(item for item in message.items() if item[0] != "content"),
            *(("text", part["text"]) for part in _parts_of(message) if part["type"] == "text"),
        ]
        for field, text in texts:
            if not isinstance(text, str):
                raise Error(f"a message's {field} is a {type(text).__name__}. Give it as text.")
            utf8(text)
    return [part["image"] for message in messages for part in _parts_of(message) if part["type"] == "image"]


def _as_text(parts: list[dict[str, str]]) -> str:
    """Where a template knows no pictures, the models' own code puts each on a line, before the text."""
    return "".join(part["text"] if part["type"] == "text" else f"{MARKER}\n" for part in parts)


def render(template: str, messages: Sequence[Message], control_tokens: Sequence[str], **variables: Any) -> bytes:
    """The prompt, with a marker for each picture, and with escapes, so that only the template's own markup counts."""
    markup = re.compile("(?=" + "|".join(map(re.escape, [*control_tokens, MARKER, *_PLACEHOLDERS])) + ")")
    compiled, count = environment().from_string(template), len(images_in(messages))
    variables |= {"add_generation_prompt": True, "tools": None, "documents": None}

    def escaped(fields: Mapping[str, Any]) -> dict[str, str]:
        return {
            name: markup.sub(_FROM_MESSAGE, text)
            for name, text in fields.items()
            if isinstance(text, str) and name != "image"
        }

    def rendered(form: Callable[[list[dict[str, str]]], object]) -> str:
        formed = [
            escaped(m) | ({"content": form(list(map(escaped, _parts_of(m))))} if "content" in m else {})
            for m in messages
        ]
        return compiled.render(variables, messages=formed)

    # Some templates take only text, and some, such as LLaVA's, drop all but lists of parts.
    prompt = None
    if count or "selectattr('type'" in template.replace('"', "'"):
        with contextlib.suppress(TypeError, jinja2.TemplateError):
            prompt, found = re.subn(
                f"(?<!{_FROM_MESSAGE})({'|'.join(map(re.escape, _PLACEHOLDERS))})", MARKER, rendered(list)
            )
            prompt = prompt if found == count and "[{'type': " not in prompt else None
    return (rendered(_as_text) if prompt is None else prompt).encode(errors="surrogateescape")
