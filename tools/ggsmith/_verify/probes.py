"""The texts and conversations that a file and its source are both given."""

import random
from collections.abc import Callable
from typing import Any

PROSE = (
    "The river rises in the hills to the north and reaches the sea after about 240 kilometres. For most of its history "
    "the town at its mouth lived from fishing and from the trade in salt, but the railway, which opened in 1871, "
    "brought visitors from the capital, and the first hotels were built along the shore.\n\nQuestion: What changed the "
    "town?\nAnswer: The railway did, because it made the journey short enough for a weekend.\n\n"
    "def distance(a, b):\n    return abs(a - b)\n"
)

# Each kind of boundary that some splitter treats in its own way.
TEXTS = (
    *("", "word", PROSE, "1 12 123 1234 12345 3.14159 ½ ٣٤٥", "I'd say she'll go, WE'VE gone, it's 'quoted'"),
    *("camelCase HTTPServer snake_case a/b/\n/c ...!?\r\n\r\n", "tabs\t\tand \n \n lines\n\n\nend"),
    *(
        "naïve façade, Straße, ветер, 北极星と한글, שלום, हिन्दी, 🌊👩‍👩‍👧",
        " leading",
        "runs   of    spaces  ",
        "cafe\u0301",
    ),
)

_TOOL = {
    "name": "tide",
    "description": "Gives the tide.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "Where."}},
        "required": ["port"],
    },
}
_CALL = {"type": "function", "id": "call12345", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
_SYSTEM, _USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " When is high tide? "}
_TYPED_TOOL = {
    "name": "moor",
    "description": "Books a berth, «à quai».",
    "parameters": {
        "type": "object",
        "properties": {
            "nights": {"type": "integer", "description": "How many."},
            "side": {"type": "string", "description": "Which.", "enum": ["port", "starboard"]},
            "crew": {"type": "array", "description": "Names.", "items": {"type": "string"}},
            "boat": {"type": "object", "description": "Its size.", "properties": {"length": {"type": "number"}}},
            "power": {"type": "boolean", "description": "From the shore."},
        },
        "required": ["nights"],
    },
}
_TYPED_ARGUMENTS = {"nights": 2, "side": "port", "crew": ["Zoé"], "boat": {"length": 9.5}, "power": True}
_TYPED_CALL = {"type": "function", "id": "call67890", "function": {"name": "moor", "arguments": _TYPED_ARGUMENTS}}
_TOOLS = [{"type": "function", "function": function} for function in (_TOOL, _TYPED_TOOL)]
_REASONED = {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "thinking": "Look it up."}
_ANSWER = {"role": "assistant", "content": "<think>\nLook it up.\n</think>\n\nAt noon."}
_RESULT = {"role": "tool", "tool_call_id": "call12345", "name": "tide", "content": "12:00"}
_TYPED_RESULT = {"role": "tool", "tool_call_id": "call67890", "name": "moor", "content": '{"berth": 7}'}

# The messages, and the template's other variables.
CONVERSATIONS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "one question": ([_USER], {"add_generation_prompt": True}),
    "a system message": ([_SYSTEM, _USER], {"add_generation_prompt": True}),
    "several turns": ([_USER, _ANSWER, _USER], {"add_generation_prompt": True}),
    "a finished exchange": ([_SYSTEM, _USER, _ANSWER], {"add_generation_prompt": False}),
    "no thinking": ([_USER], {"add_generation_prompt": True, "enable_thinking": False}),
    "a tool call": (
        [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT],
        {"add_generation_prompt": True, "tools": [{"type": "function", "function": _TOOL}]},
    ),
    "a list of tools": ([_SYSTEM, _USER], {"add_generation_prompt": True, "tools": _TOOLS}),
    "a call with each type of value": (
        [_USER, _REASONED | {"tool_calls": [_TYPED_CALL]}, _TYPED_RESULT, _REASONED | {"content": "Done."}],
        {"add_generation_prompt": False, "tools": _TOOLS},
    ),
    "parallel tool calls": (
        [_USER, _REASONED | {"tool_calls": [_CALL, _TYPED_CALL]}, _RESULT, _TYPED_RESULT],
        {"add_generation_prompt": True, "tools": _TOOLS},
    ),
    "a reasoning effort": ([_USER], {"add_generation_prompt": True, "reasoning_effort": "low"}),
}


def vocabulary_texts(ids: list[int], decode: Callable[[list[int]], str]) -> list[str]:
    """Every token once, among random neighbours."""
    shuffled = random.Random(0).sample(ids, len(ids))
    return [decode(shuffled[start : start + 8]) for start in range(0, len(shuffled), 8)]
