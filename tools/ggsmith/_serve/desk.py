"""A model in service, whatever protocol brings the requests: their places, their threads, their way to the engine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from PIL import Image

from .._binding.handles import EMBEDS, GENERATES, RERANKS
from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .embedder import Embedder
from .errors import ApiError, out_of_memory, shutting_down
from .jobs import Event, Job
from .metrics import Metrics
from .scheduler import Scheduler
from .settings import LARGEST_BODY, SMALL_BODY
from .spool import Spool

# The slots share the tokens that `run` gives its one sequence.
DEFAULT_TOKENS, SHORTEST_DEFAULT_CONTEXT = 32768, 2048
FAREWELL_SECONDS = 1  # after a signal, for clients to take their 503
PIXEL_BLOCK_BYTES = 64 << 20  # glibc may keep a freed block of up to 32 MiB, and Pillow's usual ones are smaller

_PURPOSES = {GENERATES: "a model that generates text", EMBEDS: "an embedder", RERANKS: "a reranker"}


class Parsed(Protocol):
    @property
    def has_pictures(self) -> bool: ...


_Body = TypeVar("_Body", bound=Parsed)
_Result = TypeVar("_Result")


def check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise ApiError(f"the body is over the limit of {LARGEST_BODY:,} bytes. Send less.", 413)


async def until(work: Awaitable[_Result], interruption: Awaitable[object]) -> "asyncio.Future[_Result] | None":
    """The finished work, or None if the interruption came first."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait((working, waiting), return_when=asyncio.FIRST_COMPLETED)
        return working if working.done() else None
    finally:
        working.cancel()
        waiting.cancel()


def _without_traceback(work: Callable[[], _Result]) -> _Result:
    """A refusal's frames hold the body and its pixels, and would stay in a cycle until the collector came."""
    try:
        return work()
    except Error as error:
        refusal = ApiError.of(error)
    except MemoryError:
        refusal = out_of_memory()
    refusal.__context__ = None
    raise refusal.with_traceback(None)


class Desk:
    """Once it is made, only the event loop's thread touches it."""

    def __init__(self, model: LoadedModel, slots: int, queue: int) -> None:
        Image.core.set_block_size(PIXEL_BLOCK_BYTES)  # type: ignore[attr-defined]
        self.model, self.slots, self.metrics = model, slots, Metrics()
        self.taken, self._places = 0, slots + queue
        self._planners = ThreadPoolExecutor(self._places, "planner")
        self._decoder = ThreadPoolExecutor(1, "decoder")  # for all that takes much memory: large bodies and pictures
        self._large_turn = asyncio.Lock()
        self._is_closing = asyncio.Event()
        self._engine: Scheduler | Embedder
        if model.handle.purpose == GENERATES:
            length = min(model.handle.trained_context, max(DEFAULT_TOKENS // slots, SHORTEST_DEFAULT_CONTEXT))
            context = model.new_context(slots, length)
            self._engine = Scheduler(model, context, self._decoder, self.metrics)
        else:
            context = model.new_context(1)
            self._engine = Embedder(model, context, self.metrics)
        self.context_length, self.device, self.takes_pictures = context.length, context.device, context.takes_pictures

    def __str__(self) -> str:
        holds = f"{self.slots} slots of" if isinstance(self._engine, Scheduler) else "texts of up to"
        return f"{holds} {self.context_length} tokens, on {self.device}"

    def check_purpose(self, wanted: int) -> None:
        if (purpose := self.model.handle.purpose) != wanted:
            raise ApiError(
                f"this request needs {_PURPOSES[wanted]}, but the server has {_PURPOSES[purpose]}. "
                "Serve each model on a port of its own.",
                param="model",
                code="unsupported_model",
            )

    @property
    def embedder(self) -> Embedder:
        assert isinstance(self._engine, Embedder)
        return self._engine

    def close(self) -> None:
        """Ends every request with a 503, without waiting for any thread."""
        self._is_closing.set()
        self._engine.stop()

    def join(self) -> None:
        """After `close`, on any thread: waits until no thread uses the model."""
        self._engine.join()
        self._planners.shutdown(cancel_futures=True)
        self._decoder.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """A request takes one before its body is read."""
        if self.taken >= self._places:
            raise ApiError(
                f"the server has {self._places} requests, which fills its slots and its queue. Try again later.",
                429,
                code="queue_full",
            )
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    async def unless_closed(self, work: Awaitable[_Result]) -> _Result:
        finished = await until(work, self._is_closing.wait())
        if not finished:
            raise shutting_down()
        return finished.result()

    async def in_thread(self, work: Callable[[], _Result], is_large: bool = False) -> _Result:
        if self._is_closing.is_set():
            raise shutting_down()
        threads = self._decoder if is_large else self._planners
        return await asyncio.get_running_loop().run_in_executor(threads, _without_traceback, work)

    async def plan(self, spool: Spool, parse: Callable[[bytes], _Body], plan: Callable[[_Body], _Result]) -> _Result:
        """For a request whose plan keeps nothing large of its body."""
        if spool.size > SMALL_BODY:
            return await self.in_thread(lambda: plan(parse(spool.read(range(spool.size)))), is_large=True)
        body = await self.in_thread(lambda: parse(spool.read(range(spool.size))))
        return await self.in_thread(lambda: plan(body), is_large=body.has_pictures)

    async def answer(
        self, spool: Spool, parse: Callable[[bytes], _Body], answer: Callable[[_Body], Awaitable[_Result]]
    ) -> _Result:
        """For one that needs its body to the end. Large ones take turns, so that the queue holds none in memory."""
        is_large = spool.size > SMALL_BODY
        async with self._large_turn if is_large else contextlib.nullcontext():
            return await answer(await self.in_thread(lambda: parse(spool.read(range(spool.size))), is_large))

    @contextlib.contextmanager
    def generating(self, jobs: Sequence[Job], start: float) -> Iterator[AsyncIterator[Event]]:
        """The jobs' events, to the last one's end. Leaving cancels them. `start` is when the body had arrived."""
        assert isinstance(self._engine, Scheduler)
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event | Error]()

        def emit(event: Event | Error) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        for job in jobs:
            job.emit = emit
        self._engine.submit(jobs)
        try:
            yield self._events(queue, len(jobs), start)
        finally:
            self._engine.cancel(jobs)

    async def _events(self, queue: asyncio.Queue[Event | Error], unfinished: int, start: float) -> AsyncIterator[Event]:
        event = await queue.get()
        self.metrics.first_text_seconds.observe(time.monotonic() - start)
        while isinstance(event, Event):
            yield event
            unfinished -= bool(event.finish_reason)
            if not unfinished:
                return
            event = await queue.get()
        raise event
