"""Starts and stops the server."""

import asyncio
import ipaddress
import logging
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import uvicorn
from PIL import Image

from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .connections import with_send_timeout
from .exchange import Desk
from .log import Log
from .metrics import Metrics
from .routes import application
from .scheduler import Scheduler
from .settings import Settings

# The slots share the tokens that `run` gives its one sequence.
DEFAULT_TOKENS, SHORTEST_DEFAULT_CONTEXT = 32768, 2048
PIXEL_BLOCK_BYTES = 64 << 20  # glibc may keep a freed block of up to 32 MiB, and Pillow's usual ones are smaller
FAREWELL_SECONDS = 1  # after a signal, for clients to take their 503
SEND_BUFFER_BYTES = 1 << 17  # left to itself it grows to megabytes, which hide whether a client still reads


def _listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"cannot listen on {settings.host}, port {settings.port}: {error}. Change --host or --port."
        ) from None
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
    Image.core.set_block_size(PIXEL_BLOCK_BYTES)  # type: ignore[attr-defined]
    with _listen(settings) as listener:
        trained = model.handle.trained_context
        length = min(trained, max(DEFAULT_TOKENS // settings.slots, SHORTEST_DEFAULT_CONTEXT))
        context, metrics, log = model.new_context(settings.slots, length), Metrics(), Log()
        places, decoder = settings.slots + settings.queue, ThreadPoolExecutor(1, "decoder")
        scheduler = Scheduler(model, context, decoder, metrics)
        desk = Desk(scheduler, metrics, ThreadPoolExecutor(places, "planner"), decoder, places)
        config = uvicorn.Config(
            application(model, context.length, desk, settings, log),
            http=with_send_timeout(settings.send_seconds),
            lifespan="off",
            ws="none",
            log_level="error",
            timeout_graceful_shutdown=2 * FAREWELL_SECONDS,
        )
        server = _Server(config)
        server.desk, server.log = desk, log
        host, port = listener.getsockname()[:2]
        if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
            logging.getLogger("ggsmith").warning(f"anyone who reaches {host} can use the model. Set --api-key.")
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        slots = f"{settings.slots} slots of {context.length} tokens, on {context.device}"
        print(f"serving {settings.name} at http://{address}/v1 ({slots})", file=sys.stderr, flush=True)
        server.run([listener])
        os._exit(0)  # uvicorn has raised the signal again, which only a container's first process survives
