"""Times generation through the server, for one client and for several, against `ggsmith bench`.

Run it from the checkout, with the serve extra installed: python -m tools.bench.serving GGUF
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path

from .rounds import GGSMITH, positive, print_table, run


@contextmanager
def listening(*words: object) -> Iterator[tuple[int, int]]:
    """The process id and the port of a ggsmith command that serves."""
    command = list(map(str, [*GGSMITH, *words]))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            line = server.stderr.readline()
            address = re.search(r"127\.0\.0\.1:(\d+)", line)
            if not address:
                sys.exit(line)
            yield server.pid, int(address[1])
        finally:
            server.terminate()


def serving(*flags: object) -> AbstractContextManager[tuple[int, int]]:
    return listening("serve", "--port", 0, *flags)


def streamed_tokens(port: int, route: str, body: Mapping[str, object]) -> int:
    """The number of tokens that came."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, json.dumps({**body, **streaming}))
        events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    if not (events and events[-1].get("usage")):
        sys.exit(f"error: the server gave no whole reply: {events[-1:]}")
    return int(events[-1]["usage"]["completion_tokens"])


def stream(port: int, tokens: int, seed: int, prompt: object = "Once") -> int:
    """With the API's own sampling, over the whole vocabulary."""
    body = {"prompt": prompt, "max_tokens": tokens, "seed": seed, "ignore_eos": True}
    return streamed_tokens(port, "/v1/completions", body)


def rate(client: Callable[[int], int], clients: int) -> float:
    """From the first request to the last byte. A client gets a seed, and returns its number of tokens."""
    start = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        total = sum(pool.map(client, range(clients)))
    return total / (time.monotonic() - start)


def _round(args: argparse.Namespace, port: int) -> dict[str, float]:
    flags = ["-m", args.file, "-p", 0, "-n", args.generate, "-t", args.threads, "-r", 1, "-o", "json"]
    bench = json.loads(run(*GGSMITH, "bench", *flags).output)[0]["avg_ts"]
    one, several = (rate(partial(stream, port, args.generate), clients) for clients in (1, args.clients))
    return {
        "bench, tokens/s": bench,
        "One client / bench": one / bench,
        f"{args.clients} clients' total / one's": several / one,
    }


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="GGUF")
    for name, default in (("threads", 2), ("rounds", 15), ("generate", 64), ("clients", 4)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    return parser.parse_args()


def main() -> None:
    args = arguments(__doc__)
    with serving("-m", args.file, "-t", args.threads, "-np", args.clients) as (_, port):
        rate(partial(stream, port, 2), args.clients)  # maps the file
        print_table([_round(args, port) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
