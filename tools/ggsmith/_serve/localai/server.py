"""Starts and stops the service."""

import asyncio
import contextlib
import os
import signal
import sys
from typing import NoReturn

import grpc

from ..._errors import Error
from ..addresses import address_of, listen, warn_if_open
from ..desk import FAREWELL_SECONDS, until
from ..log import Log
from ..settings import LARGEST_BODY
from .calls import handlers
from .service import Service

STOP_SECONDS = 3  # for a quantization to remove its partial file
PARENT_SECONDS = 0.5  # between two looks at the parent process
_OPTIONS = {
    "grpc.max_receive_message_length": LARGEST_BODY,
    "grpc.so_reuseport": 0,  # or a second server on the port would silently get half of the calls
    "grpc.http2.bdp_probe": 0,  # it would let requests that have no place yet pile up in memory
}


async def _orphaned(parent: int | None) -> None:
    """LocalAI cannot stop its back ends if it is killed itself, and they would keep their memory."""
    while parent in (None, os.getppid()):
        await asyncio.sleep(PARENT_SECONDS)


async def _serve(address: str, token: bytes | None, parent: int | None) -> NoReturn:
    log, stopping = Log(), asyncio.Event()
    service = Service(log)
    server = grpc.aio.server(handlers=[handlers(service.methods(), token, log)], options=list(_OPTIONS.items()))
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise Error(f"cannot listen on {address}. Change --addr.") from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await server.start()
    print(f"serving LocalAI's back-end service at {address.rpartition(':')[0]}:{port}", file=sys.stderr, flush=True)
    await until(stopping.wait(), _orphaned(parent))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(STOP_SECONDS):
            await asyncio.gather(service.close(), server.stop(FAREWELL_SECONDS))
    log.close(FAREWELL_SECONDS)
    os._exit(0)


def serve(host: str, port: int, token: bytes | None, parent: int | None) -> None:
    """It ends the process, because closing a model would have to wait for the step that is running.

    With the id of its `parent`, it ends when that process has.
    """
    with listen(host, port, "--addr") as probe:  # gRPC does not say why it cannot
        address = f"{address_of(probe).rpartition(':')[0]}:{port}"
        if not token:
            warn_if_open(probe, "can load models, and write files. Set LOCALAI_GRPC_AUTH_TOKEN.")
    asyncio.run(_serve(address, token, parent))
