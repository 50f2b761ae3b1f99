"""Times each file alone, and with a random adapter on every matrix of its layers.

Each round runs both once, so that a ratio compares runs from the same seconds. Run it from the checkout, with ggsmith
installed: python -m tools.bench.adapters GGUF...
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np

import ggsmith

from .rounds import CHECKOUT, positive, print_table, run

_MATRIX = re.compile(r"blk\.\d+\.(?!.*(conv(1d)?\.|norm)).*\.weight")


def save_random_adapter(base: Path, path: Path, rank: int, dtype: str) -> None:
    """It is small enough to leave the model's choice of experts much as it is."""
    file, generator = ggsmith.inspect(base), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, file["metadata"]["general.architecture"])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for tensor in file["tensors"]:
        if not _MATRIX.fullmatch(tensor["name"]) or len(tensor["shape"]) < 2:
            continue
        columns, rows, *stack = tensor["shape"]
        for side, shape in (("a", (*stack, rank, columns)), ("b", (*stack, rows, rank))):
            writer.add_tensor(f"{tensor['name']}.lora_{side}", generator.normal(0, 0.01, shape).astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rates(args: argparse.Namespace, file: Path, *more: object) -> list[float]:
    flags = ["-p", args.prompt, "-n", args.generate, "-t", args.threads, "-r", 1, "-o", "json"]
    output = run(CHECKOUT / "build/bin/ggsmith-bench", "-m", file, *flags, *more).output
    return [test["avg_ts"] for test in json.loads(output)]


def _round(args: argparse.Namespace, adapters: dict[Path, Path]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for file, adapter in adapters.items():
        rates = zip(("prompt", "generation"), _rates(args, file), _rates(args, file, "--lora", adapter), strict=True)
        for work, alone, adapted in rates:
            figures |= {f"{file.stem}: {work}, tokens/s": adapted, f"{file.stem}: {work} / base's": adapted / alone}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument("--type", choices=("float16", "float32"), default="float16", help="the adapter's")
    for name, default in (("rank", 16), ("threads", 2), ("rounds", 9), ("prompt", 256), ("generate", 64)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        adapters = {file: Path(folder, f"{number}.gguf") for number, file in enumerate(args.files)}
        for file, adapter in adapters.items():
            save_random_adapter(file, adapter, args.rank, args.type)
        rounds = [_round(args, adapters) for _ in range(args.rounds)]
    system = ggsmith.info()
    print(f"Rank {args.rank}, {args.threads} threads, {system['variant']} on {system['cpu']}, {args.rounds} rounds\n")
    print_table(rounds)


if __name__ == "__main__":
    main()
