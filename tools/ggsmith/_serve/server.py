"""Starts and stops the server."""

import asyncio
import ipaddress
import logging
import socket
import sys

import uvicorn

from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .exchange import Desk
from .metrics import Metrics
from .routes import application
from .scheduler import Scheduler
from .settings import Settings

# The slots share the tokens that `run` gives its one sequence.
DEFAULT_TOKENS, SHORTEST_DEFAULT_CONTEXT = 32768, 2048


def _listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"cannot listen on {settings.host}, port {settings.port}: {error}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class _Server(uvicorn.Server):
    scheduler: Scheduler

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for every reply to end."""
        await asyncio.to_thread(self.scheduler.stop)
        await super().shutdown(sockets)


def serve(model: LoadedModel, settings: Settings) -> None:
    with _listen(settings) as listener:
        trained = model.handle.trained_context
        length = min(trained, max(DEFAULT_TOKENS // settings.slots, SHORTEST_DEFAULT_CONTEXT))
        context, metrics = model.new_context(settings.slots, length), Metrics()
        desk = Desk(Scheduler(context, model.vocab_size, metrics), metrics, settings.slots + settings.queue)
        app = application(model, context.length, desk, settings)
        server = _Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=5))
        server.scheduler = desk.scheduler
        host, port = listener.getsockname()[:2]
        if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
            logging.getLogger("ggsmith").warning(f"anyone who reaches {host} can use the model. Set --api-key.")
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        slots = f"{settings.slots} slots of {context.length} tokens, on {context.device}"
        print(f"serving {settings.name} at http://{address}/v1 ({slots})", file=sys.stderr, flush=True)
        try:
            server.run([listener])
        finally:
            desk.scheduler.stop()
