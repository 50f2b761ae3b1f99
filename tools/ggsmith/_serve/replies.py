"""A request's events in OpenAI's shapes, as chunks or as one whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .._generate.loaded_model import LoadedModel
from .._generate.replies.deltas import Delta, joined
from .bodies import ChatBody, CompletionBody
from .jobs import Event, Job
from .logprobs import CompletionLogprobs, chat_logprobs

Json = dict[str, Any]


def _delta_of(event: Event) -> Delta:
    return Delta(event.text, event.reasoning, list(event.calls))


class Reply(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChatBody | CompletionBody, jobs: Sequence[Job], model: LoadedModel, name: str) -> None:
        """It keeps nothing large of the body."""
        self.jobs, self._tokens = jobs, model.vocabulary.tokens
        self.streams, self.streams_usage = body.stream, body.stream_options.include_usage
        self._n, self._logprobs = body.n, body.logprobs
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self.openings = [Event(job.choice, "", [], None) for job in jobs]

    @abstractmethod
    def _choice(self, event: Event, is_whole: bool, is_first: bool) -> Json: ...

    def _shaped(self, event: Event, is_whole: bool, is_first: bool) -> Json:
        return {"index": event.choice, **self._choice(event, is_whole, is_first), "finish_reason": event.finish_reason}

    def usage(self) -> Json:
        """A prompt counts once, however many replies it gets."""
        firsts = self.jobs[:: self._n]
        prompt, completion = sum(len(job.prompt) for job in firsts), sum(job.generated for job in self.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
        }

    def chunk(self, event: Event, is_first: bool = False) -> Json:
        usage = {"usage": None} if self.streams_usage else {}
        return self._head | {"object": self.chunk_object, "choices": [self._shaped(event, False, is_first)]} | usage

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self.usage()}

    def whole(self, events: Sequence[Event]) -> Json:
        choices = []
        for opening in self.openings:
            own = [opening, *(event for event in events if event.choice == opening.choice)]
            total, scores = joined(map(_delta_of, own)), [score for event in own for score in event.scores]
            whole = Event(opening.choice, total.content, scores, own[-1].finish_reason, total.reasoning, total.calls)
            choices.append(self._shaped(whole, True, True))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self.usage()}


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, event: Event, is_whole: bool, is_first: bool) -> Json:
        delta = _delta_of(event)
        message = delta.as_message() if is_whole else ({"role": "assistant"} if is_first else {}) | delta.as_chunk()
        logprobs = chat_logprobs(event.scores, self._tokens) if self._logprobs else None
        return {"message" if is_whole else "delta": message, "logprobs": logprobs}


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, jobs: Sequence[Job], model: LoadedModel, name: str) -> None:
        super().__init__(body, jobs, model, name)
        texts = [given if isinstance(given, str) else model.detokenize(given) for given in body.prompt]
        self._scores = [CompletionLogprobs(model.vocabulary, texts[job.choice // body.n], job) for job in jobs]
        if body.echo:
            self.openings = [Event(job.choice, texts[job.choice // body.n], [], None) for job in jobs]

    def _choice(self, event: Event, is_whole: bool, is_first: bool) -> Json:
        logprobs = None if self._logprobs is None else self._scores[event.choice].listed(event.scores, is_first)
        return {"text": event.text, "logprobs": logprobs}
