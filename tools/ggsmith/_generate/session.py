"""A model with one context: evaluating and generating, or embedding."""

import functools
import logging
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._binding.arrays import Floats, new_floats
from .._binding.handles import EMBEDS, GENERATES, RERANKS, PromptChoice
from .._errors import Error, utf8, whole
from .context import Context, Piece
from .embedding import Results, warn_of_cuts
from .loaded_model import LoadedModel
from .pacing import Pacer
from .prompts import ImagePrompt, ImageSource, Tokens, bitmap_of, keys_of
from .sampling import Sampler, Sampling, TokenFilter, completed
from .transcript import Transcript

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from .replies.deltas import Delta
    from .replies.plan import ReplyPlan


def _checked_ids(ids: Iterable[int]) -> list[int]:
    return [whole("a token id", int(id_)) for id_ in ids]


class Session(LoadedModel):
    """Threads that share it take turns."""

    _context: Context | None = None

    @property
    def context(self) -> Context:
        """It is made on first use, in each process: tokenizing needs no threads, no cache and no device."""
        with self.handle.lock:
            self.handle.check_open()
            if not self._context or self._context.process != os.getpid():
                self._context = self.new_context(sequences=1)
            return self._context

    def reset(self) -> None:
        with self.handle.lock:
            self.context.truncate(0, 0)

    @functools.cached_property
    def _pacer(self) -> Pacer:
        return Pacer()

    @functools.cached_property
    def _short_context(self) -> int:
        """The length past which LongRoPE gives a whole sequence other frequencies; 0 for other models."""
        return int(self.handle.describe_plan()["short_context"])

    def _pieces(self, tokens: Tokens, first: int) -> Iterable[range]:
        before = len(self.context.held[0]) - first
        if len(tokens) - first <= 1 or before + len(tokens) > self.context.length:
            return [range(first, len(tokens))]  # the library refuses too many before it does any work
        # Pieces that ended within the short context would be run with the wrong frequencies.
        is_long = 0 < self._short_context < before + len(tokens)
        return self._pacer.pieces(keys_of(tokens), first, self._short_context + 1 - before if is_long else 0)

    def _append_piece(self, tokens: Tokens, piece: range, wanted: int, logits: Floats) -> None:
        """`logits` has a row for each of the last `wanted` of all the tokens."""
        first_wanted = len(tokens) - wanted
        rows = max(piece.stop - max(piece.start, first_wanted), 0)
        target = logits[piece.start - first_wanted :] if piece.start > first_wanted else logits
        if isinstance(tokens, ImagePrompt):
            self.context.append_part(0, tokens, piece, rows, target)
        else:
            self.context.append([Piece(0, tokens[piece.start : piece.stop], rows)], target)

    def _append(self, given: Sequence[int] | ImagePrompt, first: int, wanted: int, logits: Floats) -> None:
        """Appends the tokens from `first` on, and gets the logits of the last `wanted`. Ctrl-C appends none."""
        tokens = given if isinstance(given, ImagePrompt) else _checked_ids(given)
        with self.handle.lock:
            if isinstance(tokens, ImagePrompt) and not tokens.fits(self.projector):
                raise Error(f"the prompt was made by another model. Make it with {self.handle.path}.")
            context = self.context
            length = len(context.held[0])
            try:
                for piece in self._pieces(tokens, first):
                    self._append_piece(tokens, piece, wanted, logits)
            except BaseException:
                context.truncate(0, length)
                raise

    def eval(self, tokens: Sequence[int] | ImagePrompt, wanted: int | None = None) -> "NDArray[np.float32]":
        """Appends the tokens, and returns the logits after each, or after each of the last `wanted`."""
        import numpy as np

        self.handle.check_purpose(GENERATES)
        rows = len(tokens) if wanted is None else wanted
        if len(tokens) > self.context.length:
            rows = 0  # the library will refuse them, so no memory is taken
        logits = np.empty((rows, self.vocab_size), np.float32)
        self._append(tokens, 0, rows, logits)
        return logits

    def embed_image(self, image: ImageSource) -> "NDArray[np.float32]":
        import numpy as np

        bitmap = bitmap_of(image)
        tokens = self.projector.measure_image(bitmap.width, bitmap.height)["tokens"]
        embeddings = np.empty((tokens, self.handle.width), np.float32)
        with self.handle.lock:
            self.context.encode_image(bitmap, embeddings)
        return embeddings

    def run_texts(self, texts: Iterable[str], query: str | None, prompt: PromptChoice, warns: bool = True) -> Results:
        """Their vectors, or with a query their scores."""
        self.handle.check_purpose(EMBEDS if query is None else RERANKS)
        with self.handle.lock:
            results = self.context.run_texts(self.handle, texts, query, prompt)
        if warns:
            warn_of_cuts(self.handle.path, results)
        return results

    def stream(
        self,
        prompt: str | Sequence[int] | ImagePrompt,
        max_tokens: int | None,
        sampling: Sampling,
        grammar: str | Mapping[str, Any] | None,
        reuses_cache: bool = False,
        stops: Sequence[str] = (),
    ) -> Iterator[str]:
        """The continuation, in pieces that are whole characters. Bad arguments are refused before the first."""
        self.handle.check_purpose(GENERATES)
        if isinstance(prompt, str):
            prompt = self.tokenize(prompt)
        elif not isinstance(prompt, ImagePrompt):
            prompt = _checked_ids(prompt)
        constraint = None if grammar is None else self.grammars.compile(grammar)
        return self._texts(prompt, max_tokens, sampling, constraint, reuses_cache, stops, ())

    def reply(
        self,
        plan: "ReplyPlan",
        max_tokens: int | None,
        sampling: Sampling,
        reuses_cache: bool = False,
        stops: Sequence[str] = (),
    ) -> Iterator["Delta"]:
        """As `stream`, for an assistant's turn, whose reasoning and calls are parsed."""
        self.handle.check_purpose(GENERATES)
        markers = plan.chat.marker_tokens
        texts = self._texts(plan.prompt, max_tokens, sampling, plan.constraint(), reuses_cache, stops, markers)
        return plan.parser().deltas_of(texts, drops_first_space=self.handle.adds_space and not plan.is_exact)

    def _texts(
        self,
        prompt: Tokens,
        max_tokens: int | None,
        sampling: Sampling,
        constraint: TokenFilter | None,
        reuses_cache: bool,
        stops: Sequence[str],
        shown_controls: Container[int],
    ) -> Iterator[str]:
        if not len(prompt):
            raise Error("the prompt has no tokens. Give some text.")
        limit = None if max_tokens is None else whole("the number of tokens to generate", max_tokens)
        if not all(isinstance(stop, str) and utf8(stop) for stop in stops):
            raise Error("a stop string is empty, or is not text. Leave it out.")
        sampler = Sampler(completed(sampling, self.handle), keys_of(prompt), constraint)
        tokens = self.sample_tokens(prompt, sampler, limit, reuses_cache)
        shown = (token for token in tokens if token in shown_controls or not self.handle.is_control(token))
        return Transcript(stops).texts_of(map(self.handle.token_bytes, shown))

    def _is_next_turn(self, keys: Sequence[int]) -> bool:
        """Whether the sequence holds some whole turns of this chat, and the chat has more."""
        shared = self.context.reusable(0, keys)
        parts = (keys[:shared], keys[shared:-1])
        return all(any(0 <= key < self.vocab_size and self.handle.is_end(key) for key in set(part)) for part in parts)

    def sample_tokens(self, prompt: Tokens, sampler: Sampler, limit: int | None, reuses_cache: bool) -> Iterator[int]:
        """Starts a new sequence. What the old one shares with the prompt is not run again, with `reuses_cache` or for a
        chat's next turn. Other prompts run whole, and so give the same bits each time."""
        logits = new_floats(self.vocab_size)
        log = logging.getLogger("ggsmith")
        with self.handle.lock:
            context = self.context
            keys = keys_of(prompt)
            first = context.reusable(0, keys) if reuses_cache or self._is_next_turn(keys) else 0
            context.truncate(0, first)
            changes = context.changes
        pending, count = prompt, 0
        while limit is None or count < limit:
            with self.handle.lock:
                if self.context is not context or context.changes != changes:
                    raise Error("the model was used for something else during this stream. Open one Model for each.")
                if len(context.held[0]) == context.length:
                    log.warning(
                        f"stopped because the context of {context.length} tokens is full. Set a larger one with -c."
                    )
                    return
                self._append(pending, first, 1, logits)
                changes = context.changes
            token = sampler.pick(logits)
            if self.is_end(token):
                return
            pending, first = [token], 0
            count += 1
            yield token
        if sampler.constraint and not sampler.constraint.is_complete:
            log.warning(f"stopped after {limit} tokens, before the grammar was complete. Allow more with -n.")
