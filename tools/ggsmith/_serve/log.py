"""The server's log on stderr: a line for each request, with no text of the user's but the names of unknown fields."""

import contextlib
import heapq
import os
import queue
import sys
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http import HTTPMethod
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

CLIENT_LEFT = 499
MOST_NAMES, LONGEST_NAME = 8, 40
MOST_WAITING_LINES = 4096


class Log:
    """A thread writes it, so that a pipe that nobody reads costs lines, and never stops the server."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(MOST_WAITING_LINES)
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):  # the reader has gone, or the disk is full
                os.write(sys.stderr.fileno(), f"{line}\n".encode())

    def write(self, line: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def close(self, seconds: float) -> None:
        self.write(None)
        self._thread.join(seconds)


@dataclass
class Entry:
    """What is known of a request. A handler finds it in its scope, as "entry"."""

    status: int | None = None  # where the response's own would mislead, as in a stream that fails
    counts: str = ""
    unknown_fields: set[str] = field(default_factory=set)


def _warning_of(names: Collection[str]) -> str:
    shown = ", ".join(f"{name[:LONGEST_NAME]!a:.{LONGEST_NAME}}" for name in heapq.nsmallest(MOST_NAMES, names))
    rest = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return f"warning: ignored unknown fields of a request: {shown}{rest}."


def counts_of(usage: Mapping[str, Any]) -> str:
    prompt = f"{usage['prompt_tokens']} prompt tokens, {usage['prompt_tokens_details']['cached_tokens']} cached"
    return f", {prompt}, {usage['completion_tokens']} generated"


def write_entry(log: Log, entry: Entry, outcome: str, start: float) -> None:
    if entry.unknown_fields:
        log.write(_warning_of(entry.unknown_fields))
    log.write(f"{time.strftime('%FT%T')} {outcome} {time.monotonic() - start:.3f} s{entry.counts}")


def logged(app: ASGIApp, paths: Collection[str], log: Log) -> ASGIApp:
    """Any other path or method could hold anything, and is written as a dash."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope["entry"] = Entry()
        start, status = time.monotonic(), CLIENT_LEFT

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, note_status)
        finally:
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
            path = scope["path"] if scope["path"] in paths else "-"
            write_entry(log, entry, f"{method} {path} {entry.status or status}", start)

    return call
