"""Times a picture's way from RGB to tokens, in ggsmith and in transformers, alternately and on the same threads.

Run it from the checkout, with ggsmith[verify] installed: python -m tools.bench.images
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import ggsmith

from .rounds import positive, print_table


def _in_transformers(name: str, dtype: str, picture: Image.Image) -> Callable[[], Any]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(name)

    def encode() -> Any:
        with torch.inference_mode():
            inputs = processor([picture], return_tensors="pt")
            parts = model.get_image_features(**inputs, return_dict=True).pooler_output
            return torch.cat([part.flatten(0, -2) for part in parts]).float().numpy()

    return encode


def _round(encoders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    seconds, tokens = {}, {}
    for name, encode in encoders.items():
        start = time.perf_counter()
        tokens[name] = encode()
        seconds[name] = time.perf_counter() - start
    peers = [name for name in encoders if name.startswith("transformers")]
    figures, want = {f"{name}, s": value for name, value in seconds.items()}, tokens[peers[0]]
    for name in (name for name in encoders if name not in peers):
        figures[f"Speed of {name} / transformers' best"] = min(map(seconds.__getitem__, peers)) / seconds[name]
        figures[f"Error of {name}, %"] = 100 * float(np.linalg.norm(tokens[name] - want) / np.linalg.norm(want))
    return figures


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM's folder or hub id")
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0"], help="of our projector")
    parser.add_argument("--peer-types", nargs="+", default=["float32", "bfloat16"], help="the first judges the error")
    for name, default in (("threads", 2), ("rounds", 5), ("width", 640), ("height", 480)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args(arguments)
    torch.set_num_threads(args.threads)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (args.height, args.width, 3), np.uint8))
    with tempfile.TemporaryDirectory() as folder:
        encoders = {f"transformers {dtype}": _in_transformers(args.model, dtype, picture) for dtype in args.peer_types}
        text = ggsmith.convert(args.model, Path(folder, "text.gguf"), type="q8_0", mmproj=False)
        for name in args.types:
            mmproj = ggsmith.convert(args.model, folder, mmproj=True, mmproj_type=name)
            model = ggsmith.Model(text, mmproj=mmproj, threads=args.threads, device="CPU")
            encoders[f"ggsmith {name}"] = functools.partial(model.embed_image, picture)
        _round(encoders)  # to warm the caches
        print_table([_round(encoders) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
