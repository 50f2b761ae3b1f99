"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, LoopControlExtension
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .._errors import Error, utf8
from .prompts import MARKER

# Marks a control token that came from a message. No valid text holds it, and it encodes as GS_PARSE_ESCAPES' byte.
_FROM_MESSAGE = "\udcff"
# What templates write for a picture. The engine writes all that goes around its tokens.
_PLACEHOLDERS = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    "(<image>./</image>)",
    "<image>",
    "<start_of_image>",
    "<|image|>",
    "[IMG]",
)
_PLACEHOLDER = re.compile(f"(?<!{_FROM_MESSAGE})({'|'.join(map(re.escape, _PLACEHOLDERS))})")
# Follows a message that is to be continued. No valid text holds it either.
_CUT = "\udcfe"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML. Templates made for llama.cpp also give it what `map` yields."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's interface

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates made for llama.cpp keep queues in lists. They get only copies of a caller's."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def _environment() -> jinja2.Environment:
    extensions = [LoopControlExtension, _GenerationTag]
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _tojson
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return sandbox


def _compile(source: str) -> jinja2.Template:
    """Raises a ValueError that says what is wrong with the template."""
    if not source.strip():
        raise ValueError("is empty")
    try:
        return _environment().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"is broken at line {error.lineno}: {str(error.message).rstrip('.'):.200}") from None
    except SyntaxError as error:  # from the Python that Jinja writes, whose lines are not the template's
        raise ValueError(f"is broken: {error.msg}") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None


class Markup(str):
    """A text of our own, in which all that came from a caller has been escaped."""

    __slots__ = ()


Message = Mapping[str, Any]
_Form = Callable[[list[dict[str, str]]], object]


def _parts_of(message: Message) -> list[Mapping[str, Any]]:
    content = message.get("content", "")
    if content is None and message.get("tool_calls"):
        return []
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
            *(item for item in message.items() if item[0] not in ("content", "tool_calls")),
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


def _broken(text: str, marker: str) -> str:
    """An escape before a user-defined token does nothing, but one inside keeps it from being found."""
    return text.replace(marker, marker[0] + _FROM_MESSAGE + marker[1:])


def _without_markers(text: str, markers: Sequence[str]) -> str:
    """One might also begin at the end of the text."""
    text = functools.reduce(_broken, markers, text)
    starts = tuple(marker[:end] for marker in markers for end in range(1, len(marker)))
    body = text.rstrip()
    return body + _FROM_MESSAGE + text[len(body) :] if body.endswith(starts) else text


class ChatTemplate:
    def __init__(
        self,
        source: str,
        control_tokens: Sequence[str],
        reply_markers: Sequence[str] = (),
        added_tags: Sequence[str] = (),
        **variables: Any,
    ) -> None:
        """Raises a ValueError whose text goes on from "the chat template".

        `reply_markers` are user-defined tokens that count only in an assistant's message. Neither they nor
        `added_tags` count in a tool's description, arguments or result.
        """
        self.source, self._reply_markers, self._tags = source, reply_markers, (*reply_markers, *added_tags)
        self._compiled = _compile(source)
        self._variables = variables | {"documents": None}
        self._selects_parts = "selectattr('type'" in source.replace('"', "'")
        markups = {*control_tokens, MARKER, *_PLACEHOLDERS}
        self._markup = re.compile(f"(?={'|'.join(map(re.escape, markups))})")
        self._spelled_escape = re.compile(rf"\\udcff{self._markup.pattern}")
        self._beginnings = {markup[:end] for markup in markups for end in range(1, len(markup))}
        self._longest = max(map(len, markups))

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Of the variables that it reads."""
        return frozenset(node.name for node in _environment().parse(self.source).find_all(Name) if node.ctx == "load")

    def escaped_data(self, value: Any) -> Any:
        """A copy of a tool's definition, arguments or result, in which nothing is markup."""
        if isinstance(value, Markup):
            return value
        if isinstance(value, str):
            text = self._markup.sub(_FROM_MESSAGE, value)
            return functools.reduce(_broken, self._tags, text)
        if isinstance(value, Mapping):
            return {self.escaped_data(key): self.escaped_data(each) for key, each in value.items()}
        return list(map(self.escaped_data, value)) if isinstance(value, list | tuple) else value

    def _escaped(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self._markup.sub(_FROM_MESSAGE, value) if type(value) is str else self.escaped_data(value)
            for name, value in fields.items()
            if name not in ("image", "content")
        }

    def _escaped_parts(self, message: Message) -> list[dict[str, str]]:
        """Markup may also begin in one part and end in the next."""
        parts = list(map(self._escaped, _parts_of(message)))
        for part in (part for part in parts[:-1] if "text" in part):
            text, end = part["text"], len(part["text"].rstrip())
            for at in reversed(range(max(end - self._longest, 0), end)):
                if text[at:end] in self._beginnings:
                    part["text"] = part["text"][:at] + _FROM_MESSAGE + part["text"][at:]
        markers = {"assistant": (), "tool": self._tags}.get(message.get("role", ""), self._reply_markers)
        for part in (part for part in parts if markers and "text" in part and not isinstance(part["text"], Markup)):
            part["text"] = _without_markers(part["text"], markers)
        return parts

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """One that loops over a message's parts finds no text among the letters of a string."""
        question = {"role": "user", "content": "ggsmith-question"}
        with contextlib.suppress(Exception):
            return self._selects_parts or question["content"] not in self._text([question], _as_text, False, {})
        return True

    def _text(self, messages: Sequence[Message], form: _Form, continues: bool, options: Mapping[str, Any]) -> str:
        contents = [self._escaped_parts(message) for message in messages]
        if continues and contents[-1] and "text" in contents[-1][-1]:
            contents[-1][-1]["text"] += _CUT
        elif continues:
            contents[-1].append({"type": "text", "text": _CUT})
        formed = [
            self._escaped(message)
            | {key: None if message[key] is None else form(parts) for key in {"content"} & {*message}}
            for message, parts in zip(messages, contents, strict=True)
        ]
        variables = {
            "add_generation_prompt": not continues,
            "tools": None,
            **self.escaped_data(options),
            **self._variables,
        }
        # Where a template prints a list or a dict as Python does, or JSON in ASCII, an escape is spelled out.
        text = self._compiled.render(variables, messages=formed)
        if "\\udcff" in text:
            text = self._spelled_escape.sub(_FROM_MESSAGE, text)
        if continues and _CUT not in text:
            raise jinja2.TemplateError("it leaves out the last message, which therefore cannot be continued")
        return text.rpartition(_CUT)[0] if continues else text

    def render(self, messages: Sequence[Message], pictures: int, continues: bool, options: Mapping[str, Any]) -> bytes:
        """The prompt, with a marker for each picture, and with escapes, so that only the template's own markup counts.

        With `continues` it ends where the last message does, even if the template would trim that.
        """
        # Some templates take only text, and some, such as LLaVA's, drop all but lists of parts.
        prompt = None
        if pictures or self._takes_only_parts:
            with contextlib.suppress(TypeError, jinja2.TemplateError):
                prompt, found = _PLACEHOLDER.subn(MARKER, self._text(messages, list, continues, options))
                prompt = prompt if found == pictures and "[{'type': " not in prompt else None
        text = self._text(messages, _as_text, continues, options) if prompt is None else prompt
        return text.encode(errors="surrogateescape")

    def transcript(self, messages: Sequence[Message]) -> str:
        """A conversation without pictures, and without the opening of a further reply."""
        return self.render(messages, 0, False, {"add_generation_prompt": False}).decode(errors="ignore")
