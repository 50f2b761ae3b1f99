"""The one thread that drives the engine. Jobs join and leave its batch between any two steps."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from .._binding.handles import ViewsHandle
from .._errors import Error
from .._generate.context import Context, Piece
from .._generate.loaded_model import LoadedModel
from .._generate.prompts import ImagePrompt, Picture
from .errors import ApiError, out_of_memory, shutting_down
from .jobs import Job
from .metrics import Metrics
from .slots import Slot, Slots

# A step takes as many tokens of prompts as keep it near this long, so that no reply stalls and no slot stays taken.
STEP_SECONDS = 0.5
FEWEST_TOKENS, MOST_TOKENS = 32, 512
SCORED_TOKENS = 64  # in a step, of prompts that are scored: each takes a row of logits


@dataclass(frozen=True)
class _Encoding:
    """The one picture that is in memory."""

    job: Job
    key: int
    views: Future[ViewsHandle]


class Scheduler:
    def __init__(self, model: LoadedModel, context: Context, decoder: Executor, metrics: Metrics) -> None:
        self._model, self._context, self._decoder, self._metrics = model, context, decoder, metrics
        self._slots = Slots(context, model.handle.is_end)
        self._logits = np.empty((len(context.held) + SCORED_TOKENS, model.vocab_size), np.float32)
        self._lock = threading.Lock()  # guards _waiting and _is_stopping
        self._waiting: list[Job] = []  # a job leaves it only once it has a slot, or is over
        self._is_stopping = False
        self._has_news = threading.Event()
        self._prompt_budget = FEWEST_TOKENS
        self._encoding: _Encoding | None = None
        self._texts_until = 0.0  # after a view, texts have the engine for as long as it took
        self._counted = [context.drafts(number) for number in range(len(context.held))]  # by the metrics
        metrics.running.set_function(lambda: len(self._slots.busy()))
        metrics.waiting.set_function(lambda: len(self._waiting))
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._thread.start()

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            if self._is_stopping:
                raise shutting_down()
            self._waiting += jobs
        self._has_news.set()

    def cancel(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.cancel()
        self._has_news.set()

    def stop(self) -> None:
        """Ends every job with an error. The step that is running may go on for long."""
        with self._lock:
            self._is_stopping = True
        self._fail_all(shutting_down())
        self._has_news.set()

    def join(self) -> None:
        self._thread.join()

    def _fail_all(self, error: Error) -> None:
        with self._lock:
            for job in (*self._waiting, *(job for _, job in self._slots.busy())):
                if not job.is_over:
                    job.fail(error)

    def _run(self) -> None:
        while True:
            self._has_news.clear()  # before the look at _is_stopping, or the news of it could be lost
            if self._is_stopping:
                return
            try:
                self._admit()
                if not self._step():
                    self._has_news.wait()
            except Exception:
                logging.getLogger("ggsmith").exception("a step failed.")
                self._fail_all(ApiError("the server failed. See its log.", 500))

    def _admit(self) -> None:
        """Frees and fills slots. A copy can take long, so it holds no lock."""
        self._slots.free_finished()
        if self._encoding and self._encoding.job is not self._slots.pictured_job():
            self._drop_encoding()
        with self._lock:
            waiting = list(self._waiting)
        for job in waiting:
            started = not job.is_over and self._start(job)
            if started or job.is_over:
                with self._lock:
                    self._waiting.remove(job)

    def _start(self, job: Job) -> bool:
        seat = self._slots.seat_for(job)
        if not seat:
            return False
        try:
            self._slots.fill(seat, job)
        except Error as error:
            job.fail(ApiError(str(error), 500))
            return False
        self._metrics.prompt_tokens.inc(len(job.prompt))
        self._metrics.cached_tokens.inc(job.cached)
        return True

    def _step(self) -> bool:
        """A pass for each reply and a share of each prompt; then one view. Returns whether there was work."""
        busy = self._slots.busy()
        share = max(self._prompt_budget // max(sum(not job.generated for _, job in busy), 1), 1)
        at_picture = [(slot, job) for slot, job in busy if job.keys[self._slots.length_of(slot)] < 0]
        scored_share = max(SCORED_TOKENS // max(sum(job.scores_prompt for _, job in busy), 1), 1)
        batch = [
            (job, self._next_piece(slot, job, min(share, scored_share) if job.scores_prompt else share))
            for slot, job in busy
            if (slot, job) not in at_picture
        ]
        start = time.monotonic()
        if batch:
            self._run_text(batch)
        count = sum(len(piece.ids) for _, piece in batch)
        if count >= FEWEST_TOKENS:
            affordable = int(count * STEP_SECONDS / max(time.monotonic() - start, 1e-6))
            self._prompt_budget = min(max(affordable, FEWEST_TOKENS), MOST_TOKENS)
        self._use_up_drafts(busy)
        has_worked = bool(batch)
        if at_picture and (not batch or time.monotonic() >= self._texts_until):
            has_worked |= self._run_view(*at_picture[0])
        self._metrics.busy_seconds.inc(time.monotonic() - start)
        return has_worked

    def _use_up_drafts(self, busy: list[tuple[Slot, Job]]) -> None:
        """Replies go on for as long as they pick the tokens of their drafts, whose logits are ready."""
        ahead = busy
        while ahead := [
            (slot, job)
            for slot, job in ahead
            if job.generated and not job.is_over and self._context.drafts(slot.number).next == job.keys[-1]
        ]:
            self._run_text([(job, Piece(slot.number, job.keys[-1:], 1)) for slot, job in ahead])
        for slot, _ in busy:
            before, now = self._counted[slot.number], self._context.drafts(slot.number)
            self._metrics.drafted_tokens.inc(now.drafted - before.drafted)
            self._metrics.accepted_tokens.inc(now.accepted - before.accepted)
            self._counted[slot.number] = now

    def _next_piece(self, slot: Slot, job: Job, most: int) -> Piece:
        """Text, up to the next picture. Only a job's last token needs logits, unless its prompt is scored.

        Siblings copy all but that token. It runs a step later, because a recurrent state could not go back over it.
        """
        first = self._slots.length_of(slot)
        limit = min(first + most, len(job.keys) - 1 if job.has_siblings else len(job.keys))
        end = first + 1
        while end < limit and job.keys[end] >= 0:
            end += 1
        return Piece(slot.number, job.keys[first:end], end - first if job.scores_prompt else int(end == len(job.keys)))

    def _run_text(self, batch: list[tuple[Job, Piece]]) -> None:
        try:
            self._context.append([piece for _, piece in batch], self._logits)
        except Error as error:  # a failed call changes no sequence, so each can try alone
            if len(batch) == 1:
                job, _ = batch[0]
                job.fail(ApiError(str(error), 500))
            else:
                for pair in batch:
                    self._run_text([pair])
            return
        end = 0
        for job, piece in batch:
            end, length = end + piece.wanted, len(self._context.held[piece.sequence])
            if job.scores_prompt and not job.generated:
                job.score_prompt(length - piece.wanted, self._logits[end - piece.wanted : end])
            if length == len(job.keys):
                self._advance(job, end - 1)

    def _drop_encoding(self) -> None:
        if self._encoding:
            self._encoding.views.cancel()
        self._encoding = None

    def _views_of(self, job: Job, picture: Picture) -> Future[ViewsHandle]:
        """Another thread decodes and resizes the picture, while texts go on."""
        if not self._encoding or self._encoding.key != picture.key:
            self._drop_encoding()
            views = self._decoder.submit(lambda: ViewsHandle(self._model.projector, picture.decode()))
            views.add_done_callback(lambda _: self._has_news.set())
            self._encoding = _Encoding(job, picture.key, views)
        return self._encoding.views

    def _run_view(self, slot: Slot, job: Job) -> bool:
        """Returns false if the picture is not ready."""
        assert isinstance(job.prompt, ImagePrompt)
        first = self._slots.length_of(slot)
        picture, run = job.prompt.picture_run(first)
        views = self._views_of(job, picture)
        if not views.done():
            return False
        if self._model.projector.is_causal:  # tokens that see each other would all be computed for each part
            run = run[: self._prompt_budget]
        start = time.monotonic()
        logits = self._logits if first + len(run) == len(job.keys) else None
        try:
            self._context.append_view(slot.number, views.result(), picture.key, run, logits)
        except Error as error:
            job.fail(error if isinstance(error, ApiError) else ApiError(str(error), 500))
        except MemoryError:
            job.fail(out_of_memory())
        end = time.monotonic()
        self._texts_until = end + (end - start)
        if self._slots.length_of(slot) == len(job.keys):
            self._advance(job, 0)
        return True

    def _advance(self, job: Job, row: int) -> None:
        before = job.generated
        try:
            job.advance(self._logits[row], has_room=len(job.keys) + 1 < self._context.length)
        except Error as error:  # its grammar has met a limit, or its biases allow no token
            job.fail(error)
        self._metrics.generated_tokens.inc(job.generated - before)
