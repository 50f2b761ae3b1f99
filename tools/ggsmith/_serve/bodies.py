"""The two requests' fields. One that is not listed is refused, and so is a value that we cannot honour."""

from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .errors import ApiError
from .settings import LONGEST_STOP, MOST_CHOICES, MOST_MESSAGES, MOST_STOPS, MOST_TOP_LOGPROBS

Count = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Nothing = Annotated[list[Any], Field(max_length=0)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _listed(value)


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients write null for what they leave to the server."""
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class ImageUrl(_Fields):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(_Fields):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        Field(max_length=MOST_MESSAGES),
        BeforeValidator(_as_parts),
    ]
    name: str | None = None
    # The official client's own messages come back with these.
    tool_calls: Nothing = []
    annotations: Nothing = []
    parsed: Any = None


class NamedSchema(_Fields):
    rules: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is always followed strictly


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    rules: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's place for it


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Fields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[int, Field(ge=-1)] = -1
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS), BeforeValidator(_listed)] = []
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
    # Labels, which ask nothing of the answer. One model is served, under any name.
    model: str = ""
    user: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = pydantic_core.from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}. Send a JSON object, in UTF-8.") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))[:200]
        if not param:
            raise ApiError("the body is not a JSON object. Send one.")
        if fault["type"] == "extra_forbidden" or fault.get("ctx", {}).get("max_length") == 0:
            raise ApiError(f"{param} is not supported. Leave it out.", param=param, code="unsupported_parameter")
        raise ApiError(f"{param}: {fault['msg']:.300}.", param=param, code="invalid_value")


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, bool | int | float] = {}
    # Values that ask for what we do anyway
    tools: Nothing = []
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    # Labels
    metadata: dict[str, str] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""


class CompletionBody(Body):
    prompt: Annotated[
        list[str | Annotated[list[Count], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MOST_CHOICES),
        BeforeValidator(_as_prompts),
    ]
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
