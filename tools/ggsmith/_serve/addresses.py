"""Where a server listens."""

import ipaddress
import logging
import socket

from .._errors import Error


def listen(host: str, port: int, flags: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}. Change {flags}.") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def warn_if_open(listener: socket.socket, consequence: str) -> None:
    host = listener.getsockname()[0]
    if not ipaddress.ip_address(host).is_loopback:
        logging.getLogger("ggsmith").warning(f"anyone who reaches {host} {consequence}")
