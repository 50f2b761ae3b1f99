"""Predict and PredictStream. A request becomes the body that it would be over HTTP, and is planned as one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core

from ..._binding.handles import GENERATES
from ..bodies import ChatBody, CompletionBody, ImageUrl
from ..errors import ApiError
from ..jobs import Event
from ..logprobs import chat_logprobs
from ..replies import ChatReply, CompletionReply, Json, Reply
from .loading import Served
from .protocol import Message, mapping_of, messages


def _json(text: str, field: str) -> Any:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False) if text else None
    except ValueError as error:
        raise ApiError(f"{field} is not valid JSON: {error}. Correct it.") from None


def _url_of(image: str) -> str:
    return image if image.startswith("data:") else f"data:;base64,{image}"


def _shared_fields(options: Message) -> Json:
    """A field that is left out arrives as 0. Where that is no usable value, it means the default."""
    for name in ("Videos", "Audios", "NegativePrompt"):
        if getattr(options, name):
            raise ApiError(f"{name} is not supported. Leave it out.", code="unsupported_parameter")
    return {
        "max_tokens": options.Tokens if options.Tokens > 0 else None,
        "seed": options.Seed,
        "temperature": options.Temperature,
        "top_k": max(options.TopK, 0),
        "top_p": options.TopP or 1,
        "min_p": options.MinP,
        "repeat_penalty": options.Penalty or 1,
        "repeat_last_n": options.Repeat or None,
        "presence_penalty": options.PresencePenalty,
        "frequency_penalty": options.FrequencyPenalty,
        "logit_bias": _json(options.LogitBias, "LogitBias"),
        "ignore_eos": options.IgnoreEOS,
        "stop": list(options.StopPrompts),
        "grammar": options.Grammar or None,
        "mirostat": options.Mirostat,
        "typical_p": options.TypicalP or 1,
        "tfs_z": options.TailFreeSamplingZ or 1,
    }


def _turns(options: Message) -> list[Json]:
    """Pictures come apart from the messages. They go before the text of the user's last one."""
    turns: list[Json] = [
        {"role": turn.role, "content": turn.content}
        | {name: getattr(turn, name) or None for name in ("name", "tool_call_id", "reasoning_content")}
        | {"tool_calls": _json(turn.tool_calls, f"Messages.{number}.tool_calls")}
        for number, turn in enumerate(options.Messages)
    ]
    if options.Images:
        last = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
        if not last:
            raise ApiError("there are Images, but no message of the user's for them. Add one.")
        pictures = [{"type": "image_url", "image_url": _url_of(image)} for image in options.Images]
        last["content"] = [*pictures, {"type": "text", "text": last["content"]}]
    return turns


def _tool_fields(options: Message) -> Json:
    """Where LocalAI sends a grammar, it has made that from the tools, and parses the reply itself."""
    if options.Grammar or not options.Tools:
        return {}
    choice = options.ToolChoice
    return {
        "tools": _json(options.Tools, "Tools"),
        "tool_choice": choice if choice.isalpha() and choice != "null" else _json(choice, "ToolChoice"),
    }


def _chat_fields(options: Message) -> Json:
    metadata = mapping_of(options.Metadata)
    variables = _json(metadata.get("chat_template_kwargs", ""), "Metadata.chat_template_kwargs") or {}
    if isinstance(variables, dict) and "enable_thinking" in metadata:
        variables.setdefault("enable_thinking", metadata["enable_thinking"] == "true")
    return _tool_fields(options) | {
        "messages": _turns(options),
        "logprobs": options.Logprobs > 0 or options.TopLogprobs > 0,
        "top_logprobs": options.TopLogprobs,
        "chat_template_kwargs": variables,
        "reasoning_effort": metadata.get("reasoning_effort") or None,
    }


@dataclass(frozen=True)
class Prediction:
    body: ChatBody | CompletionBody
    images: Sequence[ImageUrl] = ()  # for the markers of a prompt that LocalAI has templated

    @property
    def has_pictures(self) -> bool:
        return self.body.has_pictures or bool(self.images)

    @staticmethod
    def of(options: Message) -> "Prediction":
        fields = _shared_fields(options)
        if options.Messages and (options.UseTokenizerTemplate or not options.Prompt):
            return Prediction(ChatBody.checked(fields | _chat_fields(options), set()))
        fields |= {"prompt": options.Prompt, "logprobs": options.TopLogprobs or options.Logprobs or None}
        images = [ImageUrl(url=_url_of(image)) for image in options.Images]
        return Prediction(CompletionBody.checked(fields, set()), images)

    def plan(self, served: Served) -> Reply:
        served.desk.check_purpose(GENERATES)
        body, model = self.body, served.desk.model
        if isinstance(body, ChatBody):
            return ChatReply(body, served.planner.chat(body), model, "")
        return CompletionReply(body, served.planner.completion(body, self.images), model, "")


def _delta_of(message: Json) -> Message:
    calls = [
        {"index": call.get("index", number), "id": call.get("id")} | call.get("function", {})
        for number, call in enumerate(message.get("tool_calls") or ())
    ]
    return messages.ChatDelta(
        content=message.get("content"), reasoning_content=message.get("reasoning_content"), tool_calls=calls
    )


class Answers:
    """A reply's events as LocalAI's Reply messages. Each has the counts and the times so far."""

    def __init__(self, reply: Reply, tokens: Sequence[bytes], start: float) -> None:
        self._reply, self._tokens, self._start = reply, tokens, start
        self._first_text: float | None = None

    def note(self, event: Event) -> Event:
        self._first_text = self._first_text or time.monotonic()
        return event

    def _answer(self, choice: Json, events: Sequence[Event]) -> Message:
        assert self._first_text
        (job,) = self._reply.jobs
        answer = messages.Reply(
            tokens=job.generated,
            prompt_tokens=len(job.prompt),
            timing_prompt_processing=1000 * (self._first_text - self._start),
            timing_token_generation=1000 * (time.monotonic() - self._first_text),
        )
        if "text" in choice:
            answer.message = choice["text"].encode()
        elif (delta := _delta_of(choice.get("message") or choice["delta"])).ByteSize():
            answer.message = delta.content.encode()
            answer.chat_deltas.append(delta)
        if scores := [score for event in events for score in event.scores]:
            answer.logprobs = pydantic_core.to_json(chat_logprobs(scores, self._tokens))
        return answer

    def chunk(self, event: Event) -> Message:
        return self._answer(self._reply.chunk(self.note(event))["choices"][0], [event])

    def whole(self, events: Sequence[Event]) -> Message:
        return self._answer(self._reply.whole(events)["choices"][0], events)
