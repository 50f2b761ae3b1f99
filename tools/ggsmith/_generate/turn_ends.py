"""Finds the tokens with which a chat template closes a reply.

A base model that was tuned for chat writes those, though its configs often name only the base model's EOS.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .chat import ChatTemplate, Message

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")  # in which templates look for it

_QUESTION, _REASONING, _REPLY = "ggsmith-question", "ggsmith-reasoning", "ggsmith-reply"
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Token(NamedTuple):
    id: int
    text: str
    is_control: bool

    @property
    def is_markup(self) -> bool:
        """Fine-tunes often add their markers as plain tokens."""
        return self.is_control or bool(_BRACKETED.fullmatch(self.text))


def _rendered(template: "ChatTemplate", *messages: "Message") -> str:
    try:
        return template.transcript(messages)
    except Exception:  # a template is a program, and may refuse any conversation
        return ""


def turn_ends(template: "ChatTemplate", first_token: Callable[[str], Token | None]) -> list[int]:
    """`first_token` gives the token that a text starts with."""

    def closing(text: str, content: str) -> Token | None:
        token = first_token(text.partition(content)[2].lstrip())
        return token if token and token.is_markup else None

    # Some templates close only the last reply, and in others the next turn's opening closes one.
    last, earlier = _rendered(template, _USER, _ASSISTANT), _rendered(template, _USER, _ASSISTANT, _USER)
    # A token that also closes the reasoning would end a turn before its answer.
    reasoned = _rendered(template, _USER, _ASSISTANT | dict.fromkeys(REASONING_FIELDS, _REASONING))
    before_answer = reasoned.partition(_REPLY)[0].partition(_REASONING)[2]
    ends = (
        token.id
        for token in (closing(last, _REPLY), closing(earlier, _REPLY))
        if token and token.text not in before_answer and (token.is_control or token == closing(last, _QUESTION))
    )
    return list(dict.fromkeys(ends))
