"""One request for completions, from its body to its last byte or to the client's leaving."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .._errors import Error
from .errors import ApiError
from .jobs import Event
from .metrics import Metrics
from .replies import Json, Reply
from .scheduler import Scheduler
from .settings import BODY_SECONDS, LARGEST_BODY

CLIENT_LEFT = 499


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


def _server_sent(data: Json) -> str:
    """ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _body_of(request: Request) -> bytes:
    body, size = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            chunks = request.stream()
            while size <= LARGEST_BODY and (chunk := await anext(chunks, b"")):
                body += chunk
                size = len(body)
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds. Send it again.", 408) from None
    if size > LARGEST_BODY:
        raise ApiError(f"the body is over the limit of {LARGEST_BODY:,} bytes. Send less.", 413)
    return bytes(body)


@dataclass
class Desk:
    """What the exchanges share. Only the event loop's thread touches it."""

    scheduler: Scheduler
    metrics: Metrics
    places: int
    taken: int = 0


class Exchange:
    """An ASGI application for one request."""

    def __init__(self, desk: Desk, prepare: Callable[[bytes], Reply]) -> None:
        self._desk, self._prepare, self._status = desk, prepare, CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(await _body_of(Request(scope, receive)), scope, receive, send)
        except Error as error:
            refusal = ApiError.of(error)
            self._status = refusal.status
            await error_response(refusal)(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception:
            self._status = 500
            raise
        finally:
            self._desk.metrics.requests.labels(self._status).inc()

    async def _answer(self, raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        if self._desk.taken >= self._desk.places:
            raise ApiError(
                f"the server has {self._desk.places} requests, which fills its slots and its queue. Try again later.",
                429,
                code="queue_full",
            )
        self._desk.taken += 1
        try:
            start = time.monotonic()
            reply = await run_in_threadpool(self._prepare, raw)
            responding = asyncio.create_task(self._respond(reply, start, scope, receive, send))
            leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect is left to receive
            try:
                await asyncio.wait((responding, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                for job in reply.jobs:
                    job.cancel()
                leaving.cancel()
                responding.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await responding
        finally:
            self._desk.taken -= 1

    async def _respond(self, reply: Reply, start: float, scope: Scope, receive: Receive, send: Send) -> None:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event | Error]()

        def emit(event: Event | Error) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        for job in reply.jobs:
            job.emit = emit
        self._desk.scheduler.submit(reply.jobs)
        events = self._events(queue, len(reply.jobs), start)
        if reply.body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            chunks = self._chunks(reply, events)
            await StreamingResponse(chunks, headers=headers, media_type="text/event-stream").stream_response(send)
        else:
            whole = await run_in_threadpool(reply.whole, [event async for event in events])
            await JSONResponse(whole)(scope, receive, send)

    async def _events(self, queue: asyncio.Queue[Event | Error], unfinished: int, start: float) -> AsyncIterator[Event]:
        event = await queue.get()
        self._desk.metrics.first_text_seconds.observe(time.monotonic() - start)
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
        if reply.body.stream_options.include_usage:
            yield _server_sent(reply.usage_chunk())
        yield "data: [DONE]\n\n"
