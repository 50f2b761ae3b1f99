"""Ends the connection of a client that has stopped reading, which would otherwise keep its place for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def with_send_timeout(seconds: int) -> type[H11Protocol]:
    class Connection(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # writing pauses as soon as the system takes no more

        def _watch(self, unsent_before: int) -> None:
            unsent = self.transport.get_write_buffer_size()
            if unsent == unsent_before:
                self.transport.abort()
            else:
                self._timer = self.loop.call_later(seconds, self._watch, unsent)

        def _stop_watching(self) -> None:
            if self._timer:
                self._timer.cancel()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch(-1)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._stop_watching()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_watching()

    return Connection
