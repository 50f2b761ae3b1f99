"""Finds a chat template's format by rendering it: the fixed text that goes around the messages.

A template is a program, so what was found is then tried on other conversations, on another day.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from typing import Any, NamedTuple

from .._generate.chat import ChatTemplate

_SYSTEM = "ggsmith-system"
_DAY, _OTHER_DAY = datetime(2087, 11, 23, 13, 14, 15), datetime(2091, 2, 7, 4, 5, 6)
_ROLES = ("user", "assistant")
DATE_FIELDS = ("%Y", "%m", "%d", "%b", "%B")


class NoFormatError(Exception):
    """Its text goes on from "the chat template"."""


class Joint(Enum):
    """The places of the fixed text. A question is a user's message."""

    BEFORE_ONLY_QUESTION = 1
    BEFORE_FIRST_QUESTION = 2
    BEFORE_LATER_QUESTION = 3
    BEFORE_LAST_QUESTION = 4
    BEFORE_GREETING = 5  # a reply that opens the conversation
    BEFORE_REPLY = 6
    BEFORE_PREFILL = 7  # a last reply, which the model continues
    ENDING = 8


OPENINGS = (Joint.BEFORE_ONLY_QUESTION, Joint.BEFORE_FIRST_QUESTION, Joint.BEFORE_GREETING)  # of a conversation


class Slot(NamedTuple):
    """What varies in a joint: "system", "yesterday" as in ISO 8601, or one of DATE_FIELDS of today."""

    name: str


Text = tuple[str | Slot, ...]
Joints = dict[Joint, Text]  # without BEFORE_GREETING if the template takes none


def _joint_before(index: int, roles: Sequence[str]) -> Joint:
    if roles[index] == "assistant":
        return (
            Joint.BEFORE_GREETING if not index else Joint.BEFORE_REPLY if roles[index + 1 :] else Joint.BEFORE_PREFILL
        )
    if "user" in roles[index + 1 :]:
        return Joint.BEFORE_LATER_QUESTION if index else Joint.BEFORE_FIRST_QUESTION
    return Joint.BEFORE_LAST_QUESTION if index else Joint.BEFORE_ONLY_QUESTION


def _joints_in(roles: Sequence[str]) -> list[Joint]:
    joints = [_joint_before(index, roles) for index in range(len(roles))]
    return [*joints, Joint.ENDING] if roles[-1] == "user" else joints


def _alternating(count: int, first: int = 0) -> list[str]:
    return [_ROLES[(first + index) % 2] for index in range(count)]


def _filled(text: Text, system: str, day: datetime) -> str:
    values = {name: day.strftime(name) for name in DATE_FIELDS}
    values |= {"system": system, "yesterday": f"{day - timedelta(1):%Y-%m-%d}"}
    return "".join(values[part.name] if isinstance(part, Slot) else part for part in text)


@dataclass(frozen=True)
class Probe:
    """A template with one choice of its arguments, and with or without a system message."""

    template: ChatTemplate
    arguments: Mapping[str, Any]
    has_system: bool

    def _render(self, roles: Sequence[str], contents: Sequence[str], system: str, clock: Any) -> str:
        messages = [{"role": "system", "content": system}] * self.has_system
        messages += [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        try:
            options = {**self.arguments, "strftime_now": clock}
            return self.template.render(messages, 0, roles[-1] == "assistant", options).decode(errors="ignore")
        except Exception as error:  # a template can fail in any way
            raise NoFormatError(f"fails on a plain conversation: {' '.join(str(error).split()):.100}") from None

    def _cut(self, roles: Sequence[str]) -> Joints:
        slots: dict[str, Text] = {_SYSTEM: (Slot("system"),), f"{_DAY - timedelta(1):%Y-%m-%d}": (Slot("yesterday"),)}

        def clock(form: str) -> str:
            parts = filter(None, re.split(f"({'|'.join(DATE_FIELDS)})", form))
            if "%" in form and len(_DAY.strftime(form)) >= 4:  # a shorter one may be other text too
                slots[_DAY.strftime(form)] = tuple(Slot(part) if part in DATE_FIELDS else part for part in parts)
            return _DAY.strftime(form)

        def with_slots(text: str) -> Text:
            parts = re.split(f"({'|'.join(map(re.escape, sorted(slots, key=len, reverse=True)))})", text)
            return tuple(piece for part in parts if part for piece in slots.get(part, [part]))

        contents = [f"ggsmith-message-{index}" for index in range(len(roles))]
        parts = re.split(r"(ggsmith-message-\d)", self._render(roles, contents, _SYSTEM, clock))
        if parts[1::2] != contents:
            raise NoFormatError("leaves out, repeats or changes some messages")
        return dict(zip(_joints_in(roles), map(with_slots, parts[::2]), strict=False))

    def _fits(self, joints: Joints, roles: Sequence[str]) -> bool:
        contents = [f'Is "{index}" <odd> & {"so " * index}even?\nSay so.' for index in range(len(roles))]
        system = "Be brief,\nand 'kind'."
        texts = [_filled(joints[joint], system, _OTHER_DAY) for joint in _joints_in(roles)]
        wanted = self._render(roles, contents, system, _OTHER_DAY.strftime)
        return wanted == "".join(text + content for text, content in zip(texts, [*contents, ""], strict=False))

    def _with_optional(self, joints: Joints, joint: Joint, roles: Sequence[str], longer: Sequence[str]) -> Joints:
        """Many templates refuse a greeting or a prefill."""
        try:
            extended = joints | {joint: self._cut(roles)[joint]}
            return extended if self._fits(extended, roles) and self._fits(extended, longer) else joints
        except NoFormatError:
            return joints

    def joints(self) -> Joints:
        joints = self._cut(_alternating(5)) | self._cut(_alternating(1))
        if self.has_system and not any(Slot("system") in text for text in joints.values()):
            raise NoFormatError("leaves out the system message")
        if not all(self._fits(joints, _alternating(count)) for count in (1, 3, 5, 9)):
            raise NoFormatError("writes more than fixed text and the date around the messages")
        joints[Joint.BEFORE_PREFILL] = joints[Joint.BEFORE_REPLY]
        joints = self._with_optional(joints, Joint.BEFORE_PREFILL, _alternating(2), _alternating(4))
        return self._with_optional(joints, Joint.BEFORE_GREETING, _alternating(2, 1), _alternating(4, 1))


def with_system_in_first_question(joints: Joints) -> Joints:
    """For a template that has no place for one."""
    return {joint: (*text, Slot("system"), "\n\n") if joint in OPENINGS else text for joint, text in joints.items()}


def reasoning_tags(template: ChatTemplate) -> tuple[str, str] | None:
    """Such as <think> and </think>, if the template puts a reply's reasoning between a pair of plain tags."""
    reply = {"role": "assistant", "content": "Yes", "reasoning_content": "ggsmith-reasoning"}
    try:
        text = template.transcript([{"role": "user", "content": "Hi"}, reply])
    except Exception:  # as above
        return None
    found = re.search(r"<([A-Za-z:_]{1,30})>\s*ggsmith-reasoning\s*</\1>", text)
    return (f"<{found[1]}>", f"</{found[1]}>") if found else None
