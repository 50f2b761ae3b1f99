"""The one thread that drives the engine. Jobs join and leave its batch between any two steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .._errors import Error
from .._generate.context import Context, Piece
from .._generate.prompts import ImagePrompt
from .errors import ApiError
from .jobs import Job
from .metrics import Metrics

# A step takes as many tokens of prompts as keep it near this long, so that no reply stalls and no slot stays taken.
STEP_SECONDS = 0.5
FEWEST_TOKENS, MOST_TOKENS = 32, 512
# Another conversation's cache is overwritten only to gain this many more tokens than it loses.
WORTHWHILE_TOKENS = 64


@dataclass
class _Slot:
    number: int
    job: Job | None = None
    prompt_length: int = 0  # of its latest job
    last_used: int = 0


class Scheduler:
    def __init__(self, context: Context, vocab_size: int, metrics: Metrics) -> None:
        self._context, self._metrics = context, metrics
        self._slots = [_Slot(number) for number in range(len(context.held))]
        self._logits = np.empty((len(self._slots), vocab_size), np.float32)
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()  # guards _waiting and _is_stopping
        self._is_stopping = False
        self._admitted = 0
        self._prompt_budget = FEWEST_TOKENS
        metrics.running.set_function(lambda: sum(bool(slot.job) for slot in self._slots))
        metrics.waiting.set_function(lambda: len(self._waiting))
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._thread.start()

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            if self._is_stopping:
                raise _shutting_down()
            self._waiting += jobs
            self._changed.notify()

    def stop(self) -> None:
        """Ends every job with an error, and waits for the step that is running."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._admit():
            try:
                self._step()
            except Exception:
                logging.getLogger("ggsmith").exception("a step failed.")
                self._fail_running(ApiError("the server failed. See its log.", 500))
        self._fail_running(_shutting_down())
        for job in self._waiting:
            job.fail(_shutting_down())

    def _fail_running(self, error: Error) -> None:
        for slot in self._slots:
            if slot.job and not slot.job.is_over:
                slot.job.fail(error)

    def _admit(self) -> bool:
        """Frees and fills slots, and waits until one has work. Returns false to end."""
        with self._changed:
            while not self._is_stopping:
                for slot in self._slots:
                    if slot.job and slot.job.is_over:
                        slot.job = None
                self._waiting = deque(job for job in self._waiting if not job.is_over)
                while self._waiting and not all(slot.job for slot in self._slots):
                    self._start(self._waiting.popleft())
                if any(slot.job for slot in self._slots):
                    return True
                self._changed.wait()
        return False

    def _start(self, job: Job) -> None:
        """In the slot whose conversation it continues, or else in the one that has been idle longest."""

        def preference(slot: _Slot) -> tuple[int, int]:
            kept = self._context.reusable(slot.number, job.keys)
            lost = len(self._context.held[slot.number]) - kept
            continues = kept >= slot.prompt_length - 1
            gain = kept if continues or kept - lost >= WORTHWHILE_TOKENS else 0
            return gain, -slot.last_used

        slot = max((slot for slot in self._slots if not slot.job), key=preference)
        job.cached = self._context.reusable(slot.number, job.keys)
        self._context.truncate(slot.number, job.cached)
        self._admitted += 1
        slot.job, slot.prompt_length, slot.last_used = job, len(job.prompt), self._admitted
        self._metrics.prompt_tokens.inc(len(job.prompt))
        self._metrics.cached_tokens.inc(job.cached)

    def _next_run(self, slot: _Slot, job: Job, most: int) -> range:
        """The next tokens of one kind: at most this many of text, or all that one picture has in a row."""
        first = end = len(self._context.held[slot.number])
        if job.keys[first] < 0:
            while end < len(job.keys) and job.keys[end] == job.keys[first]:
                end += 1
        else:
            while end < min(first + most, len(job.keys)) and job.keys[end] >= 0:
                end += 1
        return range(first, end)

    def _step(self) -> None:
        """One token for each reply, and a share for each prompt; then one run of a picture."""
        busy = sorted(((slot, slot.job) for slot in self._slots if slot.job), key=lambda pair: pair[0].last_used)
        prompts = sum(not job.generated for _, job in busy)
        runs = [
            (slot, job, self._next_run(slot, job, max(self._prompt_budget // max(prompts, 1), 1))) for slot, job in busy
        ]
        batch = [
            (job, Piece(slot.number, job.keys[run.start : run.stop], _wanted_rows(job, run)))
            for slot, job, run in runs
            if job.keys[run.start] >= 0
        ]
        start = time.monotonic()
        self._run_text(batch)
        count = sum(len(piece.ids) for _, piece in batch)
        if count >= FEWEST_TOKENS:
            affordable = int(count * STEP_SECONDS / max(time.monotonic() - start, 1e-6))
            self._prompt_budget = min(max(affordable, FEWEST_TOKENS), MOST_TOKENS)
        if pictured := [(slot, job, run) for slot, job, run in runs if job.keys[run.start] < 0 and not job.is_over]:
            self._run_picture(*pictured[0])
        self._metrics.busy_seconds.inc(time.monotonic() - start)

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
        for row, job in enumerate(job for job, piece in batch if piece.wanted):
            self._advance(job, row)

    def _run_picture(self, slot: _Slot, job: Job, run: range) -> None:
        assert isinstance(job.prompt, ImagePrompt)
        wanted = _wanted_rows(job, run)
        try:
            self._context.append_part(slot.number, job.prompt, run, wanted, self._logits)
        except Error as error:
            job.fail(ApiError(str(error), 500))
        if wanted and not job.is_over:
            self._advance(job, 0)

    def _advance(self, job: Job, row: int) -> None:
        before = job.generated
        try:
            job.advance(self._logits[row], has_room=len(job.keys) + 1 < self._context.length)
        except Error as error:  # its grammar has met a limit, or its biases allow no token
            job.fail(error)
        self._metrics.generated_tokens.inc(job.generated - before)


def _wanted_rows(job: Job, run: range) -> int:
    """Only a job's last token needs logits."""
    return 1 if run.stop == len(job.keys) else 0


def _shutting_down() -> ApiError:
    return ApiError("the server is shutting down. Try again later.", 503)
