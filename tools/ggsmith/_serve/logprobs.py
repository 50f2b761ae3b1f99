"""Scores of tokens in OpenAI's two shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._generate.transcript import Scored
from .._generate.vocabulary import Vocabulary
from .jobs import Job


def _text_of(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _characters(piece: bytes) -> int:
    """Those that begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)


def chat_logprobs(scores: Sequence[Scored], pieces: Sequence[bytes]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": _text_of(pieces[token]), "logprob": logprob, "bytes": list(pieces[token])}

    return {
        "content": [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.top]}
            for score in scores
        ]
    }


def _offsets_in(text: str, tokens: Sequence[int], vocabulary: Vocabulary) -> Iterator[int]:
    """What the tokenizer added has no place in the text: a BOS, or the space that SentencePiece puts first."""
    data, at, offset = text.encode(), 0, 0
    for token in tokens:
        yield min(offset, len(text))
        piece = vocabulary.tokens[token]
        if not data.startswith(piece, at):
            piece = b"" if token in vocabulary.controls else piece.removeprefix(b" ")
        at, offset = at + len(piece), offset + _characters(piece)


class CompletionLogprobs:
    """Those of one reply, whose tokens come in order. Offsets are in characters, from the start of the prompt."""

    def __init__(self, vocabulary: Vocabulary, prompt_text: str, job: Job) -> None:
        self._pieces, self._offset = vocabulary.tokens, len(prompt_text)
        self._scored_prompt = job.keys[: len(job.prompt)] if job.scores_prompt else []
        self._prompt_offsets = iter(list(_offsets_in(prompt_text, self._scored_prompt, vocabulary)))

    def _next_offset(self, token: int) -> int:
        offset = next(self._prompt_offsets, None)
        if offset is None:
            offset, self._offset = self._offset, self._offset + _characters(self._pieces[token])
        return offset

    def _top(self, score: Scored) -> dict[str, float]:
        """Where two tokens have one text, the likelier one counts."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            top.setdefault(_text_of(self._pieces[token]), logprob)
        return top

    def listed(self, scores: Sequence[Scored], is_first: bool) -> dict[str, Any]:
        """A prompt's first token has no score, since nothing comes before it."""
        unscored = self._scored_prompt[:1] if is_first else []
        tokens, nulls = [*unscored, *(score.token for score in scores)], [None] * len(unscored)
        return {
            "tokens": [_text_of(self._pieces[token]) for token in tokens],
            "token_logprobs": [*nulls, *(score.logprob for score in scores)],
            "top_logprobs": [*nulls, *map(self._top, scores)],
            "text_offset": list(map(self._next_offset, tokens)),
        }
