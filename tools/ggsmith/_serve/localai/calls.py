"""One gRPC call: its token, its request, its answers, its status, and its line in the log."""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ..._errors import Error
from ..desk import Desk
from ..errors import ApiError
from ..log import Entry, Log, write_entry
from ..settings import BODY_SECONDS
from ..spool import Spool
from .protocol import SERVICE, Message

# LocalAI takes this status to mean that it should load the model again, so nothing else may have it.
NOT_LOADED = 412
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    NOT_LOADED: grpc.StatusCode.FAILED_PRECONDITION,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
LONGEST_DETAILS = 600  # characters; they travel percent-encoded, in a header of at most 8 KiB


def parsed(kind: Any, raw: bytes) -> Message:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise ApiError(f"the request is not a valid {kind.__name__}. Send one, with its texts in UTF-8.") from None


def text_of(error: Error) -> str:
    failure = ApiError.of(error)
    return f"{failure.body['error']['message']:.{LONGEST_DETAILS}}" + (f" ({failure.code})" if failure.code else "")


class Call:
    def __init__(self, context: Any) -> None:
        self._context = context
        self.entry = Entry()

    async def _read(self) -> bytes:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                raw = await self._context.read()
        except TimeoutError:
            raise ApiError(f"the request did not arrive in {BODY_SECONDS} seconds. Send it again.", 408) from None
        if not isinstance(raw, bytes):
            raise ApiError("the call has no request. Send one.")
        return raw

    async def request(self, kind: Any) -> Message:
        return parsed(kind, await self._read())

    @contextlib.asynccontextmanager
    async def admitted(self, desk: Desk) -> AsyncIterator[Spool]:
        """As over HTTP, a request takes its place before it is read, and its bulk waits in a spool."""
        with desk.place(), contextlib.closing(Spool()) as spool:
            spool.add(await desk.unless_closed(self._read()))
            yield spool

    async def send(self, answer: Message, seconds: int | None = None) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._context.write(answer.SerializeToString())
        except TimeoutError:
            raise ApiError(f"the client read nothing for {seconds} seconds. Read replies as they come.", 408) from None


Method = Callable[[Call], Awaitable[None]]


def _check_token(context: Any, token: bytes) -> None:
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    if not hmac.compare_digest(given.encode(errors="replace"), b"Bearer " + token):
        raise ApiError("the token is missing or wrong. Send it as the metadata `authorization: Bearer TOKEN`.", 401)


def handlers(methods: Mapping[str, Method], token: bytes | None, log: Log) -> Any:
    """Each is declared to stream both ways. That is the same on the wire, and lets it decide before it reads."""

    def handler(name: str, method: Method) -> Any:
        async def handle(requests: object, context: Any) -> None:
            call, start = Call(context), time.monotonic()
            code, details = grpc.StatusCode.CANCELLED, ""
            try:
                if token:
                    _check_token(context, token)
                await method(call)
                code = grpc.StatusCode.OK
            except Error as error:
                code, details = _CODES.get(ApiError.of(error).status, grpc.StatusCode.INVALID_ARGUMENT), text_of(error)
            except grpc.aio.BaseError:  # the client left while it was being answered
                pass
            except Exception:
                logging.getLogger("ggsmith").exception(f"{name} failed.")
                code, details = grpc.StatusCode.INTERNAL, "the server failed. See its log."
            finally:
                if name not in ("Health", "Status") or code != grpc.StatusCode.OK:  # LocalAI polls these
                    write_entry(log, call.entry, f"{name} {code.name}", start)
            context.set_code(code)
            context.set_details(details)

        return grpc.stream_stream_rpc_method_handler(handle)

    return grpc.method_handlers_generic_handler(SERVICE, {name: handler(name, each) for name, each in methods.items()})
