"""One request for completions, from its body to its last byte or to the client's leaving."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .._errors import Error
from .bodies import Body
from .errors import ApiError, out_of_memory, shutting_down
from .jobs import Event
from .log import CLIENT_LEFT, Entry
from .metrics import Metrics
from .replies import Json, Reply
from .scheduler import Scheduler
from .settings import BODY_SECONDS, LARGEST_BODY, SMALL_BODY
from .spool import Spool

_Body = TypeVar("_Body", bound=Body)
_Result = TypeVar("_Result")


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


def _server_sent(data: Json) -> str:
    """ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise ApiError(f"the body is over the limit of {LARGEST_BODY:,} bytes. Send less.", 413)


@dataclass
class Desk:
    """What the exchanges share. Only the event loop's thread touches it."""

    scheduler: Scheduler
    metrics: Metrics
    planners: Executor  # with a thread for each place
    decoder: Executor  # one thread, for all that takes much memory: large bodies and pictures
    places: int
    taken: int = 0
    is_closing: asyncio.Event = field(default_factory=asyncio.Event)

    def close(self) -> None:
        """Ends every exchange with a 503, without waiting for any thread."""
        self.is_closing.set()
        self.scheduler.stop()


async def _until(work: Awaitable[_Result], interruption: Awaitable[object]) -> "asyncio.Future[_Result] | None":
    """The finished work, or None if the interruption came first."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait((working, waiting), return_when=asyncio.FIRST_COMPLETED)
        return working if working.done() else None
    finally:
        working.cancel()
        waiting.cancel()


def _without_traceback(work: Callable[[], Reply]) -> Reply:
    """A refusal's frames hold the body and its pixels, and would stay in a cycle until the collector came."""
    try:
        return work()
    except Error as error:
        refusal = ApiError.of(error)
    except MemoryError:
        refusal = out_of_memory()
    refusal.__context__ = None
    raise refusal.with_traceback(None)


class Exchange(Generic[_Body]):
    """An ASGI application for one request."""

    def __init__(self, desk: Desk, kind: type[_Body], plan: Callable[[_Body], Reply]) -> None:
        self._desk, self._kind, self._plan = desk, kind, plan
        self._status, self._has_body = CLIENT_LEFT, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._entry: Entry = scope["entry"]
        refusal = None
        try:
            await self._answer(scope, receive, send)
        except Error as error:
            refusal = error_response(ApiError.of(error))
            self._status = refusal.status_code
        except ClientDisconnect:
            pass
        except Exception:
            self._status = 500
            raise
        finally:
            self._entry.status = self._status
            self._desk.metrics.requests.labels(self._status).inc()
        if refusal:
            await self._refuse(refusal, receive, send)

    async def _refuse(self, response: Response, receive: Receive, send: Send) -> None:
        """A client that is still sending would get a reset, and not the refusal, if the connection closed now."""
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        if not self._has_body and self._status != 408:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BODY_SECONDS):
                    while (await receive()).get("more_body"):
                        pass
        await send({"type": "http.response.body"})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, desk = Request(scope, receive), self._desk
        _check_size(int(request.headers.get("content-length", 0)))
        if desk.taken >= desk.places:
            raise ApiError(
                f"the server has {desk.places} requests, which fills its slots and its queue. Try again later.",
                429,
                code="queue_full",
            )
        desk.taken += 1
        try:
            preparation = await _until(self._prepare(request), desk.is_closing.wait())
            if not preparation:
                raise shutting_down()
            await self._serve(preparation.result(), scope, receive, send)
        finally:
            desk.taken -= 1

    async def _receive(self, request: Request, spool: Spool) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    self._has_body = not message.get("more_body")
                    _check_size(spool.size + len(message["body"]))
                    spool.add(message["body"])
                    if self._has_body:
                        return
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds. Send it again.", 408) from None

    async def _prepare(self, request: Request) -> Reply:
        run, desk = asyncio.get_running_loop().run_in_executor, self._desk
        with contextlib.closing(Spool()) as spool:

            def parse() -> _Body:
                return self._kind.parse(spool.read(range(spool.size)), self._entry.unknown_fields)

            await self._receive(request, spool)
            self._start = time.monotonic()
            if spool.size > SMALL_BODY:
                return await run(desk.decoder, _without_traceback, lambda: self._plan(parse()))
            body = await run(desk.planners, parse)
        return await run(
            desk.decoder if body.has_pictures else desk.planners, _without_traceback, lambda: self._plan(body)
        )

    async def _serve(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # After the body, only a disconnect is left to receive.
            if response := await _until(self._respond(reply, scope, receive, send), receive()):
                response.result()
        finally:
            self._desk.scheduler.cancel(reply.jobs)
            usage = reply.usage()
            prompt = f"{usage['prompt_tokens']} prompt tokens, {usage['prompt_tokens_details']['cached_tokens']} cached"
            self._entry.counts = f", {prompt}, {usage['completion_tokens']} generated"

    async def _respond(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event | Error]()

        def emit(event: Event | Error) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        for job in reply.jobs:
            job.emit = emit
        self._desk.scheduler.submit(reply.jobs)
        events = self._events(queue, len(reply.jobs))
        if reply.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            chunks = self._chunks(reply, events)
            await StreamingResponse(chunks, headers=headers, media_type="text/event-stream").stream_response(send)
        else:
            whole = await run_in_threadpool(reply.whole, [event async for event in events])
            await JSONResponse(whole)(scope, receive, send)

    async def _events(self, queue: asyncio.Queue[Event | Error], unfinished: int) -> AsyncIterator[Event]:
        event = await queue.get()
        self._desk.metrics.first_text_seconds.observe(time.monotonic() - self._start)
        while isinstance(event, Event):
            if event.finish_reason:
                unfinished -= 1
            if not unfinished:
                self._status = 200
            yield event
            if not unfinished:
                return
            event = await queue.get()
        raise event

    async def _chunks(self, reply: Reply, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        for opening in reply.openings:
            yield _server_sent(reply.chunk(opening, is_first=True))
        try:
            async for event in events:
                yield _server_sent(reply.chunk(event))
        except Error as error:  # too late for a status
            failure = ApiError.of(error)
            self._status = failure.status
            yield _server_sent(failure.body)
            return
        if reply.streams_usage:
            yield _server_sent(reply.usage_chunk())
        yield "data: [DONE]\n\n"
