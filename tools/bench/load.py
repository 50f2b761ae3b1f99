"""Measures peak memory under load: the server with large pictures and unfinished uploads, and imatrix with a long text.

Run it from the checkout on Linux, with the serve and calibrate extras installed: python -m tools.bench.load GGUF
The model needs its projector beside it. Each load gets a new process. "Beside the model" leaves out the mapped files.
"""

import argparse
import base64
import http.client
import io
import json
import random
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from PIL import Image

from .rounds import GGSMITH, positive, print_table, run
from .serving import serving

CHAT = "/v1/chat/completions"


def _picture(seed: int, size: tuple[int, int], format_: str) -> bytes:
    """A JPEG is as large as a camera's. A PNG is of blocks, or it would be over the limit for a body."""
    is_photo = format_ == "JPEG"
    shape = (size[1] // 4, size[0] // 4, 3) if is_photo else (100, 100, 3)
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))
    noise.resize(size, Image.Resampling.BILINEAR if is_photo else Image.Resampling.NEAREST).save(
        file := io.BytesIO(), format_
    )
    return file.getvalue()


def _ask(port: int, picture: bytes) -> None:
    url = f"data:image/*;base64,{base64.b64encode(picture).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(
            "POST", CHAT, json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 4})
        )
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"error: the server refused a picture: {response.read().decode()}")


def _ask_at_once(port: int, pictures: list[bytes]) -> None:
    with ThreadPoolExecutor(len(pictures)) as pool:
        list(pool.map(lambda picture: _ask(port, picture), pictures))


def _start_uploads(port: int, count: int, size: int) -> None:
    start = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n".encode() + b" " * size
    with ExitStack() as links:
        for _ in range(count):
            links.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(start)


def _peak_beside_model(args: argparse.Namespace, load: Callable[[int], None]) -> float:
    with serving("-m", args.file, "-t", args.threads) as (process, port):
        load(port)
        status, maps = (Path(f"/proc/{process}/{name}").read_text() for name in ("status", "smaps"))
    (peak,) = re.findall(r"VmHWM:\s+(\d+)", status)
    mapped = re.findall(r"\.gguf\n(?:.*\n)*?Rss:\s+(\d+)", maps)
    return (int(peak) - sum(map(int, mapped))) * 1024 / 1e6


def _imatrix_peak(args: argparse.Namespace, size: int) -> float:
    words = random.Random(0).choices(("the", "storm", "came", "over", "a", "quiet", "harbour", "at", "night."), k=2000)
    paragraph = " ".join(words) + "\n"
    with tempfile.TemporaryDirectory() as folder:
        with (text := Path(folder, "text.txt")).open("w") as file:
            file.writelines([paragraph] * max(size // len(paragraph), 1))
        flags = ["-m", args.file, "-f", text, "-o", Path(folder, "imatrix.gguf"), "--chunks", 1, "-t", args.threads]
        return run(*GGSMITH, "imatrix", *flags).peak_bytes / 1e6


def _round(args: argparse.Namespace) -> dict[str, float]:
    def scaled(width: int, height: int) -> tuple[int, int]:
        return width // args.shrink, height // args.shrink

    # A child's peak starts at its parent's size, so these come before the pictures are made.
    short, long = (_imatrix_peak(args, size) for size in (0, 70_000_000 // args.shrink))
    photos = [_picture(seed, scaled(4032, 3024), "JPEG") for seed in range(16)]
    large = [_picture(seed, scaled(8000, 8000), "PNG") for seed in range(4)]
    loads: dict[str, Callable[[int], None]] = {
        "Idle": lambda port: None,
        "16 photos at once": lambda port: _ask_at_once(port, photos),
        "4 large PNGs at once": lambda port: _ask_at_once(port, large),
        "60 unfinished uploads": lambda port: _start_uploads(port, 60, 30_000_000 // args.shrink),
    }
    figures = {f"{name}, MB beside the model": _peak_beside_model(args, load) for name, load in loads.items()}
    return figures | {"imatrix of one chunk, short text, MB": short, "imatrix of one chunk, long text, MB": long}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="GGUF")
    for name, default in (("threads", 2), ("rounds", 1)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    sizes = "divides the sizes: photos of 4032 x 3024, PNGs of 8000 x 8000, uploads of 30 MB and a text of 70 MB"
    parser.add_argument("--shrink", type=positive, default=1, metavar="N", help=sizes)
    args = parser.parse_args()
    print_table([_round(args) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
