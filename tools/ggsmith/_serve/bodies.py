"""The fields of the two requests for completions."""

# ruff: noqa: RUF012 - pydantic copies a default for each body

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from .._generate.replies.plan import ReasoningFormat
from . import foreign_fields
from .fields import Count, Fields, RequestBody, listed, listed_texts
from .foreign_fields import NO_THINKING
from .settings import LONGEST_STOP, MOST_CHOICES, MOST_MESSAGES, MOST_STOPS, MOST_TOP_LOGPROBS

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]

_STAGES = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_stops(value: Any) -> Any:
    stops = listed(value)
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _in_our_order(samplers: Any) -> Any:
    """llama-server's list of stages, by name or by letter. Those that we lack are off, or are refused themselves."""
    names = samplers.split(";") if isinstance(samplers, str) and ";" in samplers else samplers
    stages = [_STAGES.get(name, name) for name in names]
    if stages and [stage for stage in stages if stage in _STAGES.values()] != list(_STAGES.values()):
        raise ValueError(f"the order is always {', '.join(_STAGES.values())}. Leave it out")
    return samplers


class TextPart(Fields):
    foreign = foreign_fields.PART
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    foreign = foreign_fields.IMAGE_URL
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Fields):
    foreign = foreign_fields.PART
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in foreign_fields.REASONING_PARTS


def _reasoning_in(message: dict[str, Any], parts: list[Any]) -> str:
    texts = (message.get(name) for name in foreign_fields.REASONING_FIELDS)
    in_parts = (part.get(part["type"]) for part in parts if _is_reasoning(part))
    return next((text for text in (*texts, *in_parts) if text and isinstance(text, str)), "")


class Message(Fields):
    foreign = foreign_fields.MESSAGE
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        Field(max_length=MOST_MESSAGES),
        BeforeValidator(_as_parts),
    ]
    name: str | None = None
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str = ""

    @classmethod
    def _rewritten(cls, given: dict[str, Any]) -> dict[str, Any]:
        """An assistant's turn may have been all reasoning, or all calls."""
        content = given.get("content")
        given = given | {"tool_calls": given.get("tool_calls") or None}
        if given.get("role") != "assistant":
            return given | {"reasoning_content": None}
        parts = content if isinstance(content, list) else []
        if isinstance(content, list | None):
            content = [part for part in parts if not _is_reasoning(part)] or ""
        return given | {"content": content, "reasoning_content": _reasoning_in(given, parts)}


class NamedSchema(Fields):
    foreign = foreign_fields.SCHEMA
    rules: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    foreign = foreign_fields.SCHEMA
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    rules: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's place for it


class StreamOptions(Fields):
    foreign = foreign_fields.STREAM_OPTIONS
    include_usage: bool = False


class Options(Fields):
    foreign = foreign_fields.OPTIONS


class Body(RequestBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[int, Field(ge=-1)] = -1
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS), BeforeValidator(_as_stops)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Share = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # llama.cpp's additions
    grammar: str | None = None
    top_k: Count = 0
    min_p: Share = 0
    repeat_penalty: Annotated[float, Field(ge=0.001, le=1000)] = 1
    repeat_last_n: Annotated[int, Field(ge=-1, lt=2**31)] = 64
    ignore_eos: bool = False
    samplers: Annotated[list[str] | str, AfterValidator(_in_our_order)] = []
    options: Options = Options()


class ChatBody(Body):
    foreign = foreign_fields.CHAT
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Field(pattern="^[a-z_]{1,16}$")] | None = None
    # llama.cpp's additions
    reasoning_format: ReasoningFormat | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    # vLLM's additions
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @classmethod
    def _rewritten(cls, given: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in given.items() if not NO_THINKING.asks_nothing(name, value)}
        variables = given.get("chat_template_kwargs") or {}
        if len(kept) < len(given):
            kept["reasoning_effort"] = "none"
        if isinstance(reasoning := kept.get("reasoning"), dict) and reasoning.keys() == {"effort"}:
            kept["reasoning_effort"] = kept.pop("reasoning")["effort"]
        if isinstance(variables, dict):
            kept["chat_template_kwargs"] = {name: value for name, value in variables.items() if value is not None}
        if given.get("tool_choice") == "none":
            kept.pop("tools", None)
        return kept

    @property
    def has_pictures(self) -> bool:
        return any(isinstance(part, ImagePart) for message in self.messages for part in message.content)


class CompletionBody(Body):
    foreign = foreign_fields.COMPLETION
    prompt: Annotated[
        list[str | Annotated[list[Count], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MOST_CHOICES),
        BeforeValidator(listed_texts),
    ]
    logprobs: TopCount | None = None
    echo: bool = False
