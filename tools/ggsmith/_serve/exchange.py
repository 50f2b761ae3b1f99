"""One HTTP request with a body, from its headers to its last byte or to the client's leaving."""

import asyncio
import contextlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

import pydantic_core
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .._errors import Error
from .desk import Desk, check_size, until
from .errors import ApiError
from .fields import RequestBody
from .jobs import Event
from .log import CLIENT_LEFT, Entry, counts_of
from .replies import Json, Reply
from .settings import BODY_SECONDS
from .spool import Spool

_Body = TypeVar("_Body", bound=RequestBody)


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


def _server_sent(data: Json) -> str:
    """ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class _Exchange(ABC, Generic[_Body]):
    """An ASGI application for one request."""

    def __init__(self, desk: Desk, kind: type[_Body]) -> None:
        self._desk, self._kind = desk, kind
        self._status, self._has_body = CLIENT_LEFT, False

    @abstractmethod
    async def _serve(self, spool: Spool, scope: Scope, receive: Receive, send: Send) -> None:
        """After the body, only a disconnect is left to receive."""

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
        request = Request(scope, receive)
        check_size(int(request.headers.get("content-length", 0)))
        with self._desk.place(), contextlib.closing(Spool()) as spool:
            await self._desk.unless_closed(self._receive(request, spool))
            await self._serve(spool, scope, receive, send)

    async def _receive(self, request: Request, spool: Spool) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    self._has_body = not message.get("more_body")
                    check_size(spool.size + len(message["body"]))
                    spool.add(message["body"])
                    if self._has_body:
                        return
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds. Send it again.", 408) from None

    def _parse(self, raw: bytes) -> _Body:
        return self._kind.parse(raw, self._entry.unknown_fields)


class JsonExchange(_Exchange[_Body]):
    """Its answer is one JSON value."""

    def __init__(self, desk: Desk, kind: type[_Body], answer: Callable[[_Body], Awaitable[Json | list[Json]]]) -> None:
        super().__init__(desk, kind)
        self._value_for = answer

    async def _encoded(self, body: _Body) -> bytes:
        value = await self._value_for(body)
        if isinstance(value, dict) and "usage" in value:
            self._entry.counts = f", {value['usage']['prompt_tokens']} prompt tokens"
        return await self._desk.in_thread(lambda: pydantic_core.to_json(value))

    async def _serve(self, spool: Spool, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._desk.answer(spool, self._parse, self._encoded)
        if encoded := await self._desk.unless_closed(until(work, receive())):
            await Response(encoded.result(), media_type="application/json")(scope, receive, send)
            self._status = 200


class CompletionExchange(_Exchange[_Body]):
    """Its answer is generated, and may be streamed."""

    def __init__(self, desk: Desk, kind: type[_Body], plan: Callable[[_Body], Reply]) -> None:
        super().__init__(desk, kind)
        self._plan = plan

    async def _serve(self, spool: Spool, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        reply = await self._desk.unless_closed(self._desk.plan(spool, self._parse, self._plan))
        spool.close()
        try:
            with self._desk.generating(reply.jobs, start) as events:
                if response := await until(self._respond(reply, events, scope, receive, send), receive()):
                    response.result()
        finally:
            self._entry.counts = counts_of(reply.usage())

    async def _respond(
        self, reply: Reply, events: AsyncIterator[Event], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if reply.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            chunks = self._chunks(reply, events)
            await StreamingResponse(chunks, headers=headers, media_type="text/event-stream").stream_response(send)
        else:
            gathered = [event async for event in events]
            self._status = 200
            await JSONResponse(await run_in_threadpool(reply.whole, gathered))(scope, receive, send)

    async def _chunks(self, reply: Reply, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        for opening in reply.openings:
            yield _server_sent(reply.chunk(opening, is_first=True))
        try:
            async for event in events:
                if event.finish_reason and all(job.is_over for job in reply.jobs):
                    self._status = 200  # a client may leave as soon as it has seen this
                yield _server_sent(reply.chunk(event))
        except Error as error:  # too late for a status
            failure = ApiError.of(error)
            self._status = failure.status
            yield _server_sent(failure.body)
            return
        if reply.streams_usage:
            yield _server_sent(reply.usage_chunk())
        yield "data: [DONE]\n\n"
