"""Templates differ in how they want a conversation given. This puts OpenAI's messages in the form that one takes."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .call_derivation import Writer

Message = dict[str, Any]


@dataclass(frozen=True)
class Habits:
    """The defaults are transformers' conventions."""

    reasoning_field: str | None = "reasoning_content"  # None if it goes between `reasoning_markers` in the content
    reasoning_markers: tuple[str, str] = ("", "")
    wants_reasoning: bool = False  # if only an empty one
    wants_json_text: bool = False  # for a call's arguments
    wants_no_content: bool = False  # None, and not "", beside calls
    id_style: str = "given"  # or "short", nine letters and digits; or "named", in place of the tool's name
    takes_several_calls: bool = True  # in one message
    takes_content_beside_reasoning: bool = True  # in a message with calls
    tools_place: str = "variable"  # or "message", a field of the system message; or "text", in its content
    write_calls: Writer | None = None  # for a template that leaves calls to the content


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _id(style: str, call: Mapping[str, Any], number: int) -> str:
    if style == "named":
        return f"functions.{call['function']['name']}:{number}"
    if style == "short" and not re.fullmatch("[A-Za-z0-9]{9}", call["id"]):
        return hashlib.sha256(call["id"].encode()).hexdigest()[:9]
    return str(call["id"])


def _with_ids(messages: Sequence[Message], style: str) -> Iterator[Message]:
    """A result also gets the name of its tool."""
    calls: dict[str, Message] = {}
    numbers = itertools.count()
    for message in messages:
        if message.get("tool_calls"):
            renamed = [call | {"id": _id(style, call, next(numbers))} for call in message["tool_calls"]]
            calls |= {old["id"]: new for old, new in zip(message["tool_calls"], renamed, strict=True)}
            yield message | {"tool_calls": renamed}
        elif call := calls.get(message.get("tool_call_id", "")):
            yield message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        else:
            yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    while messages:
        message = messages.pop(0)
        first, *others = message.get("tool_calls") or [None]
        yield message | {"tool_calls": [first]} if others else message
        for earlier, call in itertools.pairwise([first, *others]):
            results = itertools.takewhile(lambda each: each.get("role") == "tool", messages)
            if result := next((each for each in results if each.get("tool_call_id") == earlier["id"]), None):
                messages.remove(result)
                yield result
            yield {"role": "assistant", "content": "", "tool_calls": [call]}


def _assistant(given: Message, habits: Habits, trusted: Callable[[str], str], escaped: Callable[[Any], Any]) -> Message:
    message, text = dict(given), text_of(given)
    reasoning, calls = message.pop("reasoning_content", ""), message.pop("tool_calls", [])
    before = after = ""
    if reasoning and calls and text and not habits.takes_content_beside_reasoning:
        reasoning, message["content"] = f"{reasoning}\n\n{text}", ""
    if (reasoning or habits.wants_reasoning) and habits.reasoning_field:
        message[habits.reasoning_field] = reasoning
    elif reasoning:
        before = str(escaped(reasoning)).join(habits.reasoning_markers)
    if calls and habits.write_calls:
        functions = escaped([call["function"] for call in calls])
        after = habits.write_calls([(function["name"], function["arguments"]) for function in functions])
    elif calls:
        message["tool_calls"] = [
            _with_json_text(call, trusted, escaped) if habits.wants_json_text else call for call in calls
        ]
        if not text_of(message):
            message["content"] = None if habits.wants_no_content else ""
    return message | {"content": trusted(before + escaped(text) + after)} if before or after else message


def _with_json_text(call: Message, trusted: Callable[[str], str], escaped: Callable[[Any], Any]) -> Message:
    text = trusted(json.dumps(escaped(call["function"]["arguments"]), ensure_ascii=False))
    return call | {"function": call["function"] | {"arguments": text}}


def adapted(
    messages: Sequence[Message],
    habits: Habits,
    trusted: Callable[[str], str] = str,
    escaped: Callable[[Any], Any] = lambda value: value,
) -> list[Message]:
    """`escaped` keeps a client's texts from counting as markup, and `trusted` marks a text that needs no more of it."""
    listed = list(_with_ids(messages, habits.id_style))
    return [
        _assistant(message, habits, trusted, escaped) if message.get("role") == "assistant" else message
        for message in (listed if habits.takes_several_calls else _one_call_a_turn(listed))
    ]
