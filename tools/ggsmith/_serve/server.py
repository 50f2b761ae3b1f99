"""Starts and stops the server."""

import asyncio
import os
import socket
import sys
from typing import NoReturn

import uvicorn

from .._generate.loaded_model import LoadedModel
from .addresses import address_of, listen, warn_if_open
from .connections import with_send_timeout
from .desk import FAREWELL_SECONDS, Desk
from .log import Log
from .routes import application
from .settings import Settings

SEND_BUFFER_BYTES = 1 << 17  # left to itself it grows to megabytes, which hide whether a client still reads


def _listen(settings: Settings) -> socket.socket:
    listener = listen(settings.host, settings.port, "--host or --port")
    # Connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


class _Server(uvicorn.Server):
    desk: Desk
    log: Log

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for every upload and every reply to end."""
        self.desk.close()
        asyncio.get_running_loop().call_later(FAREWELL_SECONDS, self._drop_connections)
        await super().shutdown(sockets)
        self.log.close(FAREWELL_SECONDS)


def serve(model: LoadedModel, settings: Settings) -> NoReturn:
    """It ends the process, because closing the model would have to wait for the step that is running."""
    with _listen(settings) as listener:
        desk, log = Desk(model, settings.slots, settings.queue), Log()
        config = uvicorn.Config(
            application(desk, settings, log),
            http=with_send_timeout(settings.send_seconds),
            lifespan="off",
            ws="none",
            log_level="error",
            timeout_graceful_shutdown=2 * FAREWELL_SECONDS,
        )
        server = _Server(config)
        server.desk, server.log = desk, log
        if not settings.api_key:
            warn_if_open(listener, "can use the model. Set --api-key.")
        print(f"serving {settings.name} at http://{address_of(listener)}/v1 ({desk})", file=sys.stderr, flush=True)
        server.run([listener])
        os._exit(0)  # uvicorn has raised the signal again, which only a container's first process survives
