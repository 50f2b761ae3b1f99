"""One reply in the making: from each row of logits to an event for the client."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._errors import Error
from .._generate.prompts import Tokens, keys_of
from .._generate.replies.deltas import CallDelta, Delta
from .._generate.replies.plan import ReplyPlan
from .._generate.sampling import Sampler
from .._generate.scores import log_softmax
from .._generate.transcript import Scored, Transcript
from .._generate.vocabulary import Vocabulary

Logits = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What all the replies to a request share."""

    vocabulary: Vocabulary
    max_tokens: int
    stops: Sequence[str]
    top_logprobs: int | None  # None asks for no scores
    biases: Mapping[int, float]
    presence_penalty: float
    frequency_penalty: float
    drops_first_space: bool  # the one that SentencePiece puts before a text
    scores_prompt: bool = False  # its tokens get scores too, so none of them may come from a cache
    plan: ReplyPlan | None = None  # of a chat, whose replies are parsed


@dataclass(frozen=True)
class Event:
    choice: int
    text: str
    scores: list[Scored]
    finish_reason: str | None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


def _likeliest(logprobs: Logits, count: int) -> list[tuple[int, float]]:
    ids = np.argpartition(logprobs, -min(count, len(logprobs)))[-count:].tolist() if count else []
    return sorted(((id_, float(logprobs[id_])) for id_ in ids), key=lambda pair: (-pair[1], pair[0]))


def _scored(token: int, logprobs: Logits, top_count: int | None) -> Scored:
    return Scored(token, float(logprobs[token]), _likeliest(logprobs, top_count or 0))


class Job:
    """The scheduler's thread works on it. Another may only cancel it, fail it, and read its counts."""

    emit: Callable[[Event | Error], None]

    def __init__(self, choice: int, prompt: Tokens, sampler: Sampler, rules: Rules, has_siblings: bool) -> None:
        self.choice, self.prompt, self._sampler, self._rules = choice, prompt, sampler, rules
        self.keys = list(keys_of(prompt))  # grows by each token
        self.has_siblings = has_siblings  # other replies to the very same prompt
        self.pictures_end = max((at + 1 for at, key in enumerate(self.keys) if key < 0), default=0)
        self.cached = 0  # tokens of the prompt that it did not have to compute
        self.scores_prompt = rules.scores_prompt
        self.is_over = False
        self._counts: Counter[int] = Counter()
        self._transcript = Transcript(rules.stops)
        self._parser = rules.plan.parser() if rules.plan else None
        self._biased = np.fromiter(rules.biases, np.intp), np.fromiter(rules.biases.values(), np.float32)

    @property
    def generated(self) -> int:
        return len(self.keys) - len(self.prompt)

    def cancel(self) -> None:
        self.is_over = True

    def fail(self, error: Error) -> None:
        self.is_over = True
        self.emit(error)

    def score_prompt(self, first: int, rows: Logits) -> None:
        """The rows are those of the prompt's tokens from `first` on. Each gives the score of the token after it."""
        following = zip(self.keys[first + 1 : len(self.prompt)], rows, strict=False)
        if scores := [_scored(token, log_softmax(row), self._rules.top_logprobs) for token, row in following]:
            self.emit(Event(self.choice, "", scores, None))

    def _pick(self, logits: Logits) -> int:
        rules = self._rules
        logits[self._biased[0]] += self._biased[1]
        if rules.presence_penalty or rules.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.intp)] -= rules.presence_penalty + rules.frequency_penalty * counts
        token = self._sampler.pick(logits)
        self._counts[token] += 1
        return token

    def _add_token(self, logits: Logits) -> bool:
        """Returns whether the reply has come to its own end. Scores are the model's, before any sampling setting."""
        rules, vocabulary = self._rules, self._rules.vocabulary
        logprobs = None if rules.top_logprobs is None else log_softmax(logits)
        token = self._pick(logits)
        self.keys.append(token)
        scored = None if logprobs is None else _scored(token, logprobs, rules.top_logprobs)
        if token in vocabulary.ends:
            if rules.scores_prompt:  # harnesses drop the last score as the reply's, so there must be one
                self._transcript.add(b"", scored)
            return True
        data = b"" if token in vocabulary.controls else vocabulary.tokens[token]
        if rules.drops_first_space and self.generated == 1:
            data = data.removeprefix(b" ")
        self._transcript.add(data, scored)
        return self._transcript.is_stopped

    def advance(self, logits: Logits, has_room: bool) -> None:
        has_stopped = self._rules.max_tokens > 0 and self._add_token(logits)
        reason = None
        if has_stopped:
            reason = "stop"
        elif not has_room or self.generated >= self._rules.max_tokens:
            reason = "length"
        text, scores = self._transcript.release(is_last=bool(reason))
        delta = self._parser.feed(text, is_last=bool(reason)) if self._parser else Delta(text)
        if has_stopped and self._parser and self._parser.has_calls and not self._transcript.is_stopped:
            reason = "tool_calls"
        if reason:
            self.is_over = True
        if delta or scores or reason:
            self.emit(Event(self.choice, delta.content, scores, reason, delta.reasoning, delta.calls))
