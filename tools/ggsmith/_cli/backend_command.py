"""The `backend` command's flags. The service itself is imported on use, because it needs an extra."""

import argparse
import os
import re

from .._errors import Error, missing_extra, whole


def backend(args: argparse.Namespace) -> None:
    address = re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,9})", args.addr)
    if not address:
        raise Error(f"--addr {args.addr:.80} is not an address. Give one such as 127.0.0.1:50051.")
    watches = os.environ.get("LOCALAI_BACKEND_PARENT_WATCH", "").strip().lower() not in ("", "0", "false", "no", "off")
    parent = os.getppid() if watches else None
    try:
        from .._serve.localai import server
    except ModuleNotFoundError as error:
        raise missing_extra("the back end", error.name, "serve") from None
    token = os.environb.get(b"LOCALAI_GRPC_AUTH_TOKEN") or None
    server.serve(address[1], whole("the port", int(address[2]), 0, 65535), token, parent)


def add_options(command: argparse.ArgumentParser) -> None:
    where = "where to listen; port 0 is any free one (default %(default)s)"
    command.add_argument("--addr", default="127.0.0.1:50051", metavar="HOST:PORT", help=where)
