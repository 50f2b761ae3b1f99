"""A context of the engine, and what each of its sequences holds."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._binding.arrays import Floats
from .._binding.handles import (
    Bitmap,
    ContextHandle,
    Drafts,
    Input,
    ModelHandle,
    ProjectorHandle,
    PromptChoice,
    ViewsHandle,
)
from .embedding import Results, run_texts
from .prompts import ImagePrompt


class Piece(NamedTuple):
    """Tokens for the end of a sequence. The last `wanted` of them give logits."""

    sequence: int
    ids: Sequence[int]
    wanted: int


class Context:
    """It serves one call at a time, in the process that made it."""

    def __init__(self, handle: ContextHandle, projector: ProjectorHandle | None, sequences: int) -> None:
        self._handle = handle
        self._projector = projector
        self._warning: str | None = None
        self.process = os.getpid()
        self.length = handle.length
        self.device = handle.device
        self.takes_pictures = projector is not None
        self.held: list[list[int]] = [[] for _ in range(sequences)]  # in the terms of ImagePrompt.keys
        self.changes = 0
        self._log_new_warning()

    def _log_new_warning(self) -> None:
        warning = self._handle.warning
        if warning and warning != self._warning:
            logging.getLogger("ggsmith").warning(warning)
        self._warning = warning

    def reusable(self, sequence: int, keys: Sequence[int]) -> int:
        """How much of this prompt the sequence holds. The last token is always run again, for its logits."""
        held = self.held[sequence]
        most = min(len(held), len(keys) - 1)
        return next((i for i in range(most) if held[i] != keys[i]), most)

    def truncate(self, sequence: int, length: int) -> None:
        self._handle.truncate(sequence, length)
        del self.held[sequence][length:]
        self.changes += 1

    def reused(self, sequence: int, added: int) -> int:
        """How many of its tokens are not computed again when so many are added. Some states cannot go back."""
        return self._handle.reused_length(sequence, added)

    def drafts(self, sequence: int) -> Drafts:
        """The token that it can take with no pass of the model, or -1, and its counts so far."""
        return self._handle.drafts(sequence)

    def copy(self, source: int, target: int, length: int) -> None:
        """Replaces a sequence by the start of another, without computing it."""
        self.truncate(target, 0)
        self._handle.copy_sequence(source, target, length)
        self.held[target] = self.held[source][:length]

    def append(self, pieces: Sequence[Piece], logits: Floats) -> None:
        """Runs the pieces as one batch."""
        inputs = [
            Input(id_, sequence, wants_logits=i >= len(ids) - wanted)
            for sequence, ids, wanted in pieces
            for i, id_ in enumerate(ids)
        ]
        self._handle.eval(inputs, logits)
        for piece in pieces:
            self.held[piece.sequence] += piece.ids
        self.changes += 1
        self._log_new_warning()

    def append_part(self, sequence: int, prompt: ImagePrompt, part: range, wanted: int, logits: Floats) -> None:
        assert self._projector
        bitmaps = [picture.decode() for picture in prompt.pictures]
        self._handle.eval_part(self._projector, sequence, prompt.text, bitmaps, part, wanted, logits)
        self.held[sequence] += prompt.keys[part.start : part.stop]
        self.changes += 1
        self._log_new_warning()

    def append_view(self, sequence: int, views: ViewsHandle, key: int, part: range, logits: "Floats | None") -> None:
        """Appends as many of these tokens of a picture as one more view allows. `logits` is for the part's last."""
        self.held[sequence] += [key] * self._handle.eval_views(views, sequence, part, logits)
        self.changes += 1
        self._log_new_warning()

    def run_texts(self, model: ModelHandle, texts: Iterable[str], query: str | None, prompt: PromptChoice) -> Results:
        """Their vectors, or with a query their scores."""
        return run_texts(model, self._handle, texts, query, prompt)

    def embed_tokens(self, texts: Sequence[Sequence[int]], vectors: Floats) -> None:
        self._handle.embed_tokens(texts, vectors)

    def encode_image(self, bitmap: Bitmap, embeddings: Floats) -> None:
        assert self._projector
        self._handle.encode_image(self._projector, bitmap, embeddings)
        self._log_new_warning()
