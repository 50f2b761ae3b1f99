"""Checks a conversation's calls, and gives them the one form that all else here expects."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..._errors import Error
from .habits import Message
from .tools import check_json


def _call(given: Any, place: str, default_id: str) -> Message:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Error(
            f'{place} is no call of a function. Give {{"id": ..., "function": {{"name": ..., "arguments": ...}}}}.'
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise Error(
            f"the arguments of {place} are not a JSON object. Correct them, or leave out a call that was cut off."
        )
    function = {"name": function["name"], "arguments": arguments}
    call = {"id": str(given.get("id") or default_id), "type": "function", "function": function}
    check_json(call, place)
    return call


def uses_tools(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "tool" or bool(message.get("tool_calls"))


def read_messages(given: Sequence[Mapping[str, Any]]) -> list[Message]:
    """As in OpenAI's replies, arguments may be JSON text, and an assistant's content may be None."""
    messages = []
    for m, each in enumerate(given):
        message = dict(each)
        if message.get("role") == "assistant":
            message = {"content": ""} | {name: value for name, value in message.items() if value is not None}
        if calls := message.pop("tool_calls", None):
            if message.get("role") != "assistant" or not isinstance(calls, list | tuple):
                raise Error(f"messages.{m} has tool_calls. Give them as a list, in an assistant's message.")
            message["tool_calls"] = [
                _call(call, f"messages.{m}.tool_calls.{c}", f"call{m}_{c}") for c, call in enumerate(calls)
            ]
        messages.append(message)
    return messages
