"""A context of the engine, and what each of its sequences holds."""

import ctypes
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from .._binding import native as _native
from .._binding.native import checked
from .prompts import Prompt


class Piece(NamedTuple):
    """Tokens for the end of a sequence. The last `wanted` of them give logits."""

    sequence: int
    ids: Sequence[int]
    wanted: int


class Context:
    """It serves one call at a time, in the process that made it."""

    def __init__(
        self, model: int, projector: int, where: _native.PlacementOptions, options: _native.ContextOptions
    ) -> None:
        self.process, self._library, self._projector = os.getpid(), _native.library(), projector
        with ExitStack() as made:
            options.placement = checked(self._library.gs_place(model, projector, ctypes.byref(where)))
            made.callback(self._library.gs_placement_free, options.placement)
            self._handle = checked(self._library.gs_context_create(model, ctypes.byref(options)))
            made.callback(self._library.gs_context_free, self._handle)
            self._resources = made.pop_all()
        self._warning: bytes | None = None
        self.length = int(self._call("gs_context_length"))
        self.device = str(self._call("gs_context_device").decode())
        self.held: list[list[int]] = [[] for _ in range(options.sequences)]  # in the terms of Prompt._keys
        self.changes = 0

    def close(self) -> None:
        if self.process == os.getpid():  # threads do not survive a fork
            self._resources.close()

    def _call(self, name: str, *arguments: Any) -> Any:
        result = checked(getattr(self._library, name)(self._handle, *arguments))
        if (warning := self._library.gs_context_warning(self._handle)) != self._warning:
            logging.getLogger("ggsmith").warning(os.fsdecode(warning))
        self._warning = warning
        return result

    def reusable(self, sequence: int, keys: Sequence[int]) -> int:
        """How much of this prompt the sequence holds. The last token is always run again, for its logits."""
        held = self.held[sequence]
        most = min(len(held), len(keys) - 1)
        return next((i for i in range(most) if held[i] != keys[i]), most)

    def truncate(self, sequence: int, length: int) -> None:
        self._call("gs_truncate", sequence, length)
        del self.held[sequence][length:]
        self.changes += 1

    def append(self, pieces: Sequence[Piece], logits: Any) -> None:
        """Runs the pieces as one batch."""
        inputs = [
            _native.Input(id_, sequence, i >= len(ids) - wanted)
            for sequence, ids, wanted in pieces
            for i, id_ in enumerate(ids)
        ]
        self._call("gs_eval", (_native.Input * len(inputs))(*inputs), len(inputs), logits)
        for piece in pieces:
            self.held[piece.sequence] += piece.ids
        self.changes += 1

    def append_part(self, sequence: int, prompt: Prompt, part: range, wanted: int, logits: Any) -> None:
        native = ctypes.byref(prompt._native)
        self._call("gs_eval_prompt_part", self._projector, sequence, native, part.start, part.stop, wanted, logits)
        self.held[sequence] += prompt._keys[part.start : part.stop]
        self.changes += 1

    def encode_image(self, bitmap: _native.Bitmap, embeddings: Any) -> None:
        self._call("gs_encode_image", self._projector, ctypes.byref(bitmap), embeddings)
