"""Measures conversion against llama-quantize, and the engine against this CPU's ceilings.

Each round runs everything once, so that a ratio compares runs from the same minutes. Run it from the checkout, with
ggsmith installed: python -m tools.bench.benchmark --llama-quantize PATH
"""

import argparse
import json
import math
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import ggsmith

from .rounds import CHECKOUT, positive, print_table, run

GGSMITH = [sys.executable, "-m", "ggsmith"]


@dataclass(frozen=True)
class Work:
    """What one token costs in the weight matrices. Attention is left out, so shares of a ceiling are lower bounds."""

    prompt_multiply_adds: int
    generation_bytes: int


def work_per_token(file: dict[str, Any]) -> Work:
    tensors = {tensor["name"]: tensor for tensor in file["tensors"]}
    last = file["metadata"][f"{file['metadata']['general.architecture']}.block_count"] - 1
    skipped = (f"blk.{last}.attn_output", f"blk.{last}.ffn_")  # a prompt needs these for its final token alone
    matrices = [t for name, t in tensors.items() if name.startswith("blk.") and len(t["shape"]) == 2]
    output = tensors.get("output.weight", tensors["token_embd.weight"])
    return Work(
        sum(math.prod(t["shape"]) for t in matrices if not t["name"].startswith(skipped)),
        sum(t["bytes"] for t in [*matrices, output]),
    )


def _rates(program: list[str], file: Path, args: argparse.Namespace) -> tuple[float, float]:
    flags = ["-m", file, "-p", args.prompt, "-n", args.generate, "-t", args.threads, "-r", 2, "-o", "json"]
    text = run(*program, *flags).output
    prompt, generation = (test["avg_ts"] for test in json.loads(text[text.index("[\n") :]))
    return prompt, generation


def weight_error(source: Path, quantized: Path) -> float:
    """The norm of the error over all weights, as a share of their own norm. The gguf library does the decoding."""
    wanted = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source).tensors}
    error = total = 0.0
    for tensor in gguf.GGUFReader(quantized).tensors:
        if len(tensor.shape) == 2:
            want = wanted[tensor.name].astype(np.float32)
            error += float(np.square(gguf.dequantize(tensor.data, tensor.tensor_type) - want).sum(dtype=np.float64))
            total += float(np.square(want).sum(dtype=np.float64))
    return math.sqrt(error / total)


def _conversion_round(args: argparse.Namespace, f16: Path, ours: Path, theirs: Path) -> dict[str, float]:
    for path in (ours, theirs):
        path.unlink(missing_ok=True)
    peer = run(args.llama_quantize, f16, theirs, "Q4_K_M", args.threads)
    own = run(*GGSMITH, "convert", args.model, "-o", ours, "--type", "q4_k_m", "-t", args.threads)
    return {
        "Checkpoint to Q4_K_M, s": own.seconds,
        "llama-quantize from F16, s": peer.seconds,
        "Conversion time / llama-quantize's": own.seconds / peer.seconds,
        "Conversion peak RSS, MB": own.peak_bytes / 1e6,
    }


def _ceilings(threads: int) -> list[float]:
    found = json.loads(run(CHECKOUT / "build/bench/ceilings", threads).output)
    return [found["multiply_adds_per_second"], found["bytes_per_second"]]


def _engine_round(args: argparse.Namespace, file: Path) -> dict[str, float]:
    """A shared machine's ceilings move within a minute, so the higher of two probes around the engine's run counts."""
    before = _ceilings(args.threads)
    (prompt, generation), work = _rates([*GGSMITH, "bench"], file, args), work_per_token(ggsmith.inspect(file))
    multiply_adds, memory = map(max, before, _ceilings(args.threads))
    figures = {
        "Prompt, tokens/s": prompt,
        "Multiply-add ceiling, G/s": multiply_adds / 1e9,
        "Prompt, % of the ceiling": 100 * prompt * work.prompt_multiply_adds / multiply_adds,
        "Generation, tokens/s": generation,
        "Memory ceiling, GB/s": memory / 1e9,
        "Generation, % of the ceiling": 100 * generation * work.generation_bytes / memory,
    }
    if args.peer_bench:
        peer_prompt, peer_generation = _rates(shlex.split(args.peer_bench), file, args)
        figures |= {"Prompt / peer's": prompt / peer_prompt, "Generation / peer's": generation / peer_generation}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-quantize", required=True, metavar="PATH", help="one that was built for this CPU")
    parser.add_argument("--peer-bench", metavar="COMMAND", help="a peer's llama-bench, with any flags of its own")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a hub id")
    for name, default in (("threads", 2), ("rounds", 5), ("prompt", 512), ("generate", 64)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()

    system = ggsmith.info()
    if "avx2" not in system["features"]:
        sys.exit("error: the ceilings are measured with AVX2, which this CPU lacks. Use `ggsmith bench`.")
    run(sys.executable, "-m", "SCons", "-C", CHECKOUT, "ceilings")
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as folder:
        f16, ours, theirs = (Path(folder, f"{name}.gguf") for name in ("f16", "ours", "theirs"))
        run(*GGSMITH, "convert", args.model, "-o", f16, "--type", "f16")  # also downloads, and warms the file cache
        rounds = [_conversion_round(args, f16, ours, theirs) | _engine_round(args, ours) for _ in range(args.rounds)]
        # Last, because a child's peak RSS starts from this process's.
        files = [
            f"{path.stat().st_size:,} bytes, weight error {weight_error(f16, path):.3%}" for path in (ours, theirs)
        ]

    print(f"{args.model}, {args.threads} threads, {system['variant']} on {system['cpu']}, {args.rounds} rounds\n")
    print_table(rounds)
    print(f"\nOur file: {files[0]}. llama-quantize's: {files[1]}.")


if __name__ == "__main__":
    main()
