"""The `serve` command's flags. The server itself is imported on use, because it needs an extra."""

import argparse
import os
import re
from pathlib import Path

from .._binding.header import HEADER
from .._errors import Error, missing_extra, whole
from .._generate.sampling import check_ranges
from .._serve.settings import OPENAI_SAMPLING, Settings
from . import running_commands as running
from .sampling_flags import add_sampling_options, sampling_of


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*,@\s]+", origin):
        raise Error(f"--allow-origin {text:.80} is not an origin. Give one such as https://example.com, or '*'.")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def serve(args: argparse.Namespace) -> None:
    try:
        from .._serve import server
    except ModuleNotFoundError as error:
        raise missing_extra("the server", error.name, "serve") from None
    if args.api_key is not None and not args.api_key.strip():
        raise Error("the API key is empty. Give one, or leave out --api-key and GGSMITH_API_KEY.")
    settings = Settings(
        name=os.fsencode(args.alias or args.hf or Path(args.model).name).decode(errors="replace"),
        host=args.host,
        port=whole("the port", args.port, 0, 65535),
        api_key=args.api_key and os.fsencode(args.api_key.strip()),
        slots=whole("the number of slots", args.parallel, 1, HEADER.constant("GS_MAX_SEQUENCES")),
        queue=whole("the queue's length", args.queue),
        prefills=not args.no_prefill_assistant,
        reasoning_format=args.reasoning_format,
        origins=tuple(map(_origin, args.allow_origin or ())),
        send_seconds=whole("the send timeout", args.send_timeout, 1),
        sampling=sampling_of(args),
    )
    check_ranges(settings.sampling)
    with running.open_model(args, mmproj=running.any_projector(args), **running.model_options(args)) as model:
        server.serve(model, settings)


def add_options(command: argparse.ArgumentParser) -> None:
    running.add_model(command)
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    command.add_argument("--port", type=int, default=8080, metavar="N", help="0 is any free one (default %(default)s)")
    command.add_argument(
        "--api-key",
        default=os.environ.get("GGSMITH_API_KEY"),
        metavar="KEY",
        help="guards all but /health (default: GGSMITH_API_KEY)",
    )
    command.add_argument("-a", "--alias", metavar="NAME", help="the model's name in replies (default: the file's)")
    slots = "replies that are generated at once (default %(default)s)"
    command.add_argument("-np", "--parallel", type=int, default=4, metavar="N", help=slots)
    command.add_argument(
        "--queue", type=int, default=32, metavar="N", help="requests that may wait (default %(default)s)"
    )
    pages = "a web page that may call, beside those on this machine, or '*'; may be repeated"
    command.add_argument("--allow-origin", action="append", metavar="ORIGIN", help=pages)
    stalled = "drop a client that reads nothing for this long (default %(default)s)"
    command.add_argument("--send-timeout", type=int, default=30, metavar="SECONDS", help=stalled)
    command.add_argument("--no-prefill-assistant", action="store_true", help="do not continue a last assistant message")
    running.add_reasoning_format(command)
    running.add_engine_options(command, "for each slot; the model's, up to 32768 among them all")
    add_sampling_options(command, OPENAI_SAMPLING)
