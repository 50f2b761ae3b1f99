"""Times the engine against a peer on the same files and threads, and against this CPU's ceilings.

Each round runs everything once, so that a ratio compares runs from the same minutes. Run it from the checkout, with
ggsmith installed: python -m tools.bench.engine GGUF... --peer-bench "PATH/llama-bench -rtr 1"
"""

import argparse
import json
import math
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ggsmith

from .rounds import CHECKOUT, positive, print_table, run

BENCH = [str(CHECKOUT / "build/bin/ggsmith-bench")]
Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    """What one token costs in the weight matrices. Attention is left out, so shares of a ceiling are lower bounds."""

    prompt_multiply_adds: float
    generation_bytes: float


def work_per_token(file: dict[str, Any]) -> Work:
    tensors, metadata = {tensor["name"]: tensor for tensor in file["tensors"]}, file["metadata"]
    prefix = metadata["general.architecture"]
    last = metadata[f"{prefix}.block_count"] - 1
    skipped = (f"blk.{last}.attn_output", f"blk.{last}.ffn_")  # a prompt needs these for its final token alone
    matrices = [t for name, t in tensors.items() if name.startswith("blk.") and len(t["shape"]) > 1]
    output = tensors.get("output.weight", tensors["token_embd.weight"])

    def share(tensor: dict[str, Any]) -> float:
        is_stack = "_exps." in tensor["name"]
        return float(metadata[f"{prefix}.expert_used_count"] / metadata[f"{prefix}.expert_count"]) if is_stack else 1

    return Work(
        sum(share(t) * math.prod(t["shape"]) for t in matrices if not t["name"].startswith(skipped)),
        sum(share(t) * t["bytes"] for t in [*matrices, output]),
    )


def _bench(program: list[str], file: Path, args: argparse.Namespace, *more: object) -> tuple[list[float], int]:
    """Each test's rate, and the peak memory."""
    done = run(
        *program, "-m", file, "-n", args.generate, "-t", args.threads, "-r", args.repetitions, "-o", "json", *more
    )
    return list(map(float, re.findall(r'"avg_ts": ?([\d.]+)', done.output))), done.peak_bytes


def _ceilings(threads: int) -> list[float]:
    found = json.loads(run(CHECKOUT / "build/bench/ceilings", threads).output)
    return [found["multiply_adds_per_second"], found["bytes_per_second"]]


def _compared(where: str, ours: list[float], peers: list[float]) -> Figures:
    figures: Figures = {}
    for work, own, peer in zip(("prompt", "generation"), ours, peers, strict=True):
        figures |= {f"{work}{where}, tokens/s": own, f"{work}{where} / peer's": own / peer}
    return figures


def _speeds(args: argparse.Namespace, file: Path, ceilings: list[float]) -> Figures:
    ours, own_peak = _bench(BENCH, file, args, "-p", args.prompt)
    peers, peer_peak = _bench(shlex.split(args.peer_bench), file, args, "-p", args.prompt)
    (one, four), _ = _bench(BENCH, file, args, "-p", 0, "-np", "1,4")
    work = work_per_token(ggsmith.inspect(file))
    return _compared("", ours, peers) | {
        "prompt, % of the ceiling": 100 * ours[0] * work.prompt_multiply_adds / ceilings[0],
        "generation, % of the ceiling": 100 * ours[1] * work.generation_bytes / ceilings[1],
        "generation of 4 sequences / 1": four / one,
        "peak RSS / peer's": own_peak / peer_peak,
    }


def _first_token(args: argparse.Namespace, file: Path) -> Figures:
    flags = ["-m", file, "-p", "Hello", "-n", 1, "-c", 512, "-t", args.threads]
    peer, own = (
        run(*program, *flags).seconds for program in (shlex.split(args.peer_run), [CHECKOUT / "build/bin/ggsmith-run"])
    )
    return {"start to first token, s": own, "start to first token / peer's": own / peer}


def _at_depth(args: argparse.Namespace, file: Path) -> Figures:
    """ik_llama.cpp's llama-bench has no -d. Its sweep fills the context a prompt at a time, and times each."""
    flags = ["-p", args.prompt, "-d", args.depth]
    if args.peer_sweep:
        sizes = ["-c", args.depth + args.prompt, "-ub", args.prompt, "-n", args.generate, "-t", args.threads]
        sweep = run(*shlex.split(args.peer_sweep), "-m", file, *sizes, "--output-format", "jsonl").log
        peers = [float(re.findall(rf'"speed_{work}": ([\d.]+)', sweep)[-1]) for work in ("pp", "tg")]
    else:
        peers, _ = _bench(shlex.split(args.peer_bench), file, args, *flags)
    return _compared(f" after {args.depth}", _bench(BENCH, file, args, *flags)[0], peers)


def _round(args: argparse.Namespace) -> Figures:
    if args.depth:
        return {f"{file.stem}: {name}": value for file in args.files for name, value in _at_depth(args, file).items()}
    ceilings = _ceilings(args.threads)
    figures = {"AVX2 multiply-add ceiling, G/s": ceilings[0] / 1e9, "Memory ceiling, GB/s": ceilings[1] / 1e9}
    for file in args.files:
        own = _speeds(args, file, ceilings) | (_first_token(args, file) if args.peer_run else {})
        figures |= {f"{file.stem}: {name}": value for name, value in own.items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument(
        "--peer-bench", required=True, metavar="COMMAND", help="a llama-bench, with any flags of its own"
    )
    parser.add_argument("--peer-run", metavar="COMMAND", help="its llama-cli, to time the first token")
    parser.add_argument("--depth", type=positive, help="time only with this many tokens already in the context")
    parser.add_argument("--peer-sweep", metavar="COMMAND", help="for --depth: ik_llama.cpp's llama-sweep-bench")
    for name, default in (("threads", 2), ("rounds", 5), ("repetitions", 1), ("prompt", 512), ("generate", 32)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()

    system = ggsmith.info()
    if "avx2" not in system["features"]:
        sys.exit("error: the ceilings are measured with AVX2, which this CPU lacks. Use `ggsmith bench`.")
    if system["backends"]:
        sys.exit("error: this times the CPU, but the build has a GPU back end. Run `scons` without cuda=1 and sycl=1.")
    if args.peer_sweep and (args.depth or 0) % args.prompt:
        sys.exit("error: the sweep needs a --depth that is a multiple of --prompt.")
    run(sys.executable, "-m", "SCons", "-C", CHECKOUT, "ceilings")
    rounds = [_round(args) for _ in range(args.rounds)]
    print(f"{args.threads} threads, {system['variant']} on {system['cpu']}, {args.rounds} rounds\n")
    print_table(rounds)


if __name__ == "__main__":
    main()
