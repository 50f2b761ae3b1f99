"""What a piece of a reply adds to its message, and both in OpenAI's shapes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class CallDelta:
    """A call's first has its id and its name. The arguments of all of them, joined, are a JSON object."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    @property
    def is_whole(self) -> bool:
        """Of a joined call: whether it was not cut off."""
        try:
            json.loads(self.arguments)
        except ValueError:
            return False
        return True

    def as_json(self) -> dict[str, Any]:
        if not self.id:
            return {"function": {"arguments": self.arguments}}
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def as_chunk(self) -> dict[str, Any]:
        calls = [{"index": call.index} | call.as_json() for call in self.calls]
        fields = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"content": self.content} | {name: value for name, value in fields.items() if value}

    def as_message(self) -> dict[str, Any]:
        """Of a whole reply. It can go back into the conversation."""
        calls = {"content": self.content or None, "tool_calls": [call.as_json() for call in self.calls]}
        return {"role": "assistant"} | self.as_chunk() | (calls if self.calls else {})


def joined(deltas: Iterable[Delta]) -> Delta:
    whole = Delta()
    for delta in deltas:
        whole.content += delta.content
        whole.reasoning += delta.reasoning
        for call in delta.calls:
            if whole.calls and whole.calls[-1].index == call.index:
                whole.calls[-1].arguments += call.arguments
            else:
                whole.calls.append(replace(call))
    return whole
