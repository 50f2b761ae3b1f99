"""Measures how conversion's time and memory grow with the checkpoint, on two random Llamas, one ten times the other.

Each round converts both. Run it from the checkout, with ggsmith installed: python -m tools.bench.scaling
"""

import argparse
import math
import tempfile
from pathlib import Path

from .random_checkpoints import Shapes, llama_shapes, save_random
from .rounds import CHECKOUT, GGSMITH, positive, print_table, run

VOCAB, HEAD_SIZE = 49152, 64


def _shapes(width: int, layers: int) -> Shapes:
    return llama_shapes(width, layers, VOCAB, 4 * width, width)


def _weights(width: int, layers: int) -> int:
    return sum(map(math.prod, _shapes(width, layers).values()))


def _save(folder: Path, width: int, layers: int) -> None:
    config = {"model_type": "llama", "vocab_size": VOCAB, "tie_word_embeddings": True}
    config |= {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // HEAD_SIZE}
    save_random(folder, config, _shapes(width, layers))


def _round(folder: Path, threads: int) -> dict[str, float]:
    command = [*GGSMITH, "convert", "-t", threads, "-o", folder / "out.gguf"]
    runs = []
    for name in ("small", "large"):
        runs.append(run(*command, folder / name))
        (folder / "out.gguf").unlink()
    small, large = runs
    return {
        "Small, s": small.seconds,
        "Large, s": large.seconds,
        "Large / small": large.seconds / small.seconds,
        "Small, peak RSS, MB": small.peak_bytes / 1e6,
        "Large, peak RSS, MB": large.peak_bytes / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("threads", 2), ("rounds", 3), ("width", 1536), ("layers", 12)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    small, width = _weights(args.width, args.layers), 2 * args.width  # the large one is both wider and deeper
    layers = round((10 * small - _weights(width, 0)) / (_weights(width, 1) - _weights(width, 0)))
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as folder:
        _save(Path(folder, "small"), args.width, args.layers)
        _save(Path(folder, "large"), width, layers)
        rounds = [_round(Path(folder), args.threads) for _ in range(args.rounds)]
    print(f"{small:,} and {_weights(width, layers):,} weights, from BF16 to Q4_K_M, {args.threads} threads\n")
    print_table(rounds)


if __name__ == "__main__":
    main()
