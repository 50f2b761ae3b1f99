"""Learns how a model writes its replies, by having its chat template render samples."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..turn_ends import REASONING_FIELDS
from .call_derivation import IDS, KEYS, NAMES, Call, Writer, call_syntax
from .formats import TAG, CallSyntax, ReplyFormat, shared_start
from .habits import Habits, Message, adapted
from .response_templates import call_writer, given_fields, known_fields, marker

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]  # with the template's other variables

_QUESTION, _REASONING, _CONTENT = "ggsmithquestion", "ggsmithreasoning", "ggsmithcontent"
_USER = {"role": "user", "content": _QUESTION}
_PROPERTIES = {key: {"type": "string", "description": "A value."} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_CALL: Call = (NAMES[0], {KEYS[0]: "value"})
_THINKING_ON, _THINKING_OFF = ({"enable_thinking": is_on, "thinking": is_on} for is_on in (True, False))

# gpt-oss names the tool after its channel, though its template does so before. It may also comment before a call.
_CHANNEL_CLUE = "<|channel|>analysis<|message|>"
_CHANNEL_TYPES = tuple(
    f"{kind}<|message|>" for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
)
_CHANNEL_CALLS = tuple(
    CallSyntax(f"<|channel|>{channel} to=functions.", _CHANNEL_TYPES, None, "")
    for channel in ("commentary", "analysis")
)
_CHANNEL_COMMENT = "<|channel|>commentary<|message|>"


@dataclass(frozen=True)
class Conventions:
    format: ReplyFormat
    habits: Habits
    write_calls: Writer  # as the model would


def _message(content: str = "", reasoning: str = "", calls: Sequence[Call] = (), ids: Sequence[str] = IDS) -> Message:
    listed = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": listed}


class _Samples:
    def __init__(self, render: Render, ends: Collection[str]) -> None:
        self._render, self.habits = render, Habits()
        self._end = re.compile("|".join(map(re.escape, ends)) or "$^")

    def rendered(self, messages: Sequence[Message], **variables: Any) -> str:
        try:
            return self._render(messages, {"add_generation_prompt": False, **variables})
        except Exception:  # a template is a program, and may refuse any conversation
            return ""

    def turn(self, *messages: Message, variables: Mapping[str, Any] = _THINKING_ON, **habits: Any) -> str:
        """All that follows the question. With no messages, that is the opening of a reply."""
        given = adapted([_USER, *messages], replace(self.habits, **habits))
        render = functools.partial(self.rendered, given, **variables, add_generation_prompt=not messages)
        text = ("" if any(message.get("tool_calls") for message in messages) else render()) or render(tools=_TOOLS)
        return text.rpartition(_QUESTION)[2] if _QUESTION in text else ""

    @functools.cached_property
    def header(self) -> str:
        """Up to the first thing that a model could write."""
        prompt, earlier = self.turn(), self.turn(_message(_CONTENT), _USER | {"content": "?"})
        # One that shares nothing has changed the question, as by a switch for reasoning.
        others = (self.turn(variables={}), self.turn(variables=_THINKING_OFF), earlier)
        return shared_start(prompt, *(other for other in others if shared_start(prompt, other)))

    def reply(self, message: Message) -> str:
        """What the model writes before its end token."""
        text = self.turn(message)
        text = text.removeprefix(shared_start(self.header, text))
        end = self._end.search(text, max(text.rfind(sample) for sample in (_CONTENT, *NAMES)))
        return text[: end.start()] if end else text


def _call_habits(samples: _Samples) -> Habits | None:
    """None if the template writes no calls."""
    for id_style, wants_no_content, wants_json_text in itertools.product(("given", "named"), *[(False, True)] * 2):
        habits: dict[str, Any] = {
            "id_style": id_style,
            "wants_no_content": wants_no_content,
            "wants_json_text": wants_json_text,
        }
        text = samples.turn(_message(calls=[_CALL]), **habits)
        if NAMES[0] in text and KEYS[0] in text and f"{{'{KEYS[0]}'" not in text:
            break
    else:
        return None
    if not samples.turn(_message(calls=[_CALL], ids=["call_with_a_long_id"]), **habits):
        habits["id_style"] = "short"
    return replace(samples.habits, **habits)


def _reasoning_field(samples: _Samples) -> str | None:
    """Some templates keep the reasoning only beside a call."""
    messages = (_message(_CONTENT, _REASONING), _message("", _REASONING, [_CALL]))
    fields = itertools.product(REASONING_FIELDS, messages)
    return next((field for field, each in fields if _REASONING in samples.turn(each, reasoning_field=field)), None)


def _reasoning_markers(samples: _Samples) -> tuple[str, str]:
    answering = samples.reply(_message(_CONTENT, _REASONING)).partition(_CONTENT)[0]
    calling = samples.reply(_message("", _REASONING, [_CALL])).partition(NAMES[0])[0]
    found = [text.split(_REASONING, 1) for text in (answering, calling) if _REASONING in text]
    if not found:
        return "", ""
    # An opening that no reply lacks is in the prompt.
    tags = TAG.findall(samples.turn(_message(_CONTENT, _REASONING)).partition(_REASONING)[0])
    prompted = samples.turn().removeprefix(samples.header), "".join(tags[-1:])
    opening = next((text for text in (found[0][0], *prompted) if text.strip()), "")
    close = shared_start(*(after for _, after in found))
    if _REASONING not in answering and (tag := TAG.search(close)):  # the rest opens the call
        close = close[: tag.end()]
    close = close if close.strip() else found[0][1]
    if (shorter := close.removesuffix(samples.reply(_message(_CONTENT)).partition(_CONTENT)[0])).strip():
        close = shorter  # the rest opens the content
    # After the last tag, a word may still belong to it, as a role does. What comes after a space does not.
    close = re.sub(r"(?<=\w) [^<>\[\]]*$", "", close) if TAG.search(close) else close
    return (opening, close) if opening.strip() and close.strip() else ("", "")


def _after_reasoning(text: str, close: str) -> str:
    """Templates may write an empty one."""
    _, found, rest = text.partition(close.strip() or "\0")
    return rest if found and not re.search("ggsmith", text.removesuffix(rest)) else text


def _tools_place(samples: _Samples) -> str:
    if NAMES[1] in samples.rendered([_USER], tools=_TOOLS, add_generation_prompt=True):
        return "variable"
    system = {"role": "system", "content": "", "tools": NAMES[1]}
    return "message" if NAMES[1] in samples.rendered([system, _USER]) else "text"


def derive(render: Render, source: str, ends: Collection[str], response_template: str | None = None) -> Conventions:
    """`source` is the template's text, and `ends` are the texts of the tokens that end a reply."""
    samples = _Samples(render, ends)
    if not samples.turn(_message(_CONTENT)):
        samples.habits = Habits(wants_reasoning=True)
    call_habits = _call_habits(samples)
    known = {name: each for name, each in known_fields(source).items() if name != "tool_calls" or not call_habits}
    known |= given_fields(response_template)
    samples.habits = call_habits or samples.habits
    field = _reasoning_field(samples)
    samples.habits = replace(samples.habits, reasoning_field=field or "reasoning_content")
    opening, close = _reasoning_markers(samples) if field else ("", "")
    habits = replace(samples.habits, tools_place=_tools_place(samples))
    if not close:
        markers = (
            marker(known.get("reasoning_content", {}), "open"),
            marker(known.get("reasoning_content", {}), "close"),
        )
        opening, close = markers if all(map(str.strip, markers)) else ("", "")
        if close and not field and "'thinking'" in source.replace('"', "'"):  # it takes that as a part of the content
            habits = replace(habits, reasoning_field=None, reasoning_markers=markers)
    content_open, _, content_close = _after_reasoning(samples.reply(_message(_CONTENT)), close).partition(_CONTENT)

    def write(calls: Sequence[Call]) -> str:
        text = _after_reasoning(samples.reply(_message(calls=calls)), close)
        return text.removeprefix(content_open + content_close) if content_open.strip() else text

    syntax = call_syntax(write) if call_habits else None
    if not syntax and "tool_calls" in known and (call_habits or habits.tools_place != "text"):
        write = call_writer(known["tool_calls"])  # type: ignore[assignment]
        syntax = call_syntax(write)
        habits = habits if call_habits else replace(habits, write_calls=write)
    if call_habits:
        habits = replace(
            habits,
            takes_several_calls=NAMES[1] in samples.turn(_message(calls=[_CALL, (NAMES[1], _CALL[1])])),
            takes_content_beside_reasoning=bool(samples.turn(_message(_CONTENT, _REASONING, [_CALL]))),
        )
    calls: tuple[CallSyntax, ...] = (syntax,) if syntax else ()
    content_opens: tuple[str, ...] = () if content_open.strip() in ("", opening.strip()) else (content_open,)
    if syntax and syntax.opening and close.endswith(syntax.opening):  # after reasoning, it has been read already
        calls += (replace(syntax, opening=""),)
    if opening == _CHANNEL_CLUE and syntax:
        heads = tuple(f"<|channel|>commentary{kind}" for kind in _CHANNEL_TYPES)
        calls = (replace(syntax, heads=tuple(dict.fromkeys(syntax.heads + heads))), *_CHANNEL_CALLS)
        content_opens += (_CHANNEL_COMMENT,)
    return Conventions(ReplyFormat(opening, close, content_opens, content_close.strip(), calls), habits, write)
