"""Compares --calibrate with AutoRound's GGUF export, which reads the same text: time, size and KL divergence.

Run it from the checkout, with ggsmith[verify] installed:
python -m tools.bench.autoround MODEL CALIBRATIONFILE TEXTFILE --auto-round "PATH/auto-round --iters 0"
"""

import argparse
import json
import shlex
import tempfile
from pathlib import Path

import ggsmith

from .rounds import CHECKOUT, GGSMITH, positive, print_table, run

LENGTH = 512


def _samples(args: argparse.Namespace, folder: Path) -> list[str]:
    """AutoRound drops a sample that is short of its length, so each has some tokens of the next."""
    with ggsmith.Model(ggsmith.convert(args.model, folder / "tokenizer.gguf", type="q8_0")) as model:
        ids = model.tokenize(args.calibration.read_text())
        return [model.detokenize(ids[at : at + LENGTH + 8]) for at in range(0, len(ids) - LENGTH - 8, LENGTH)]


def _figures(args: argparse.Namespace, type_name: str, samples: list[str], folder: Path) -> dict[str, float]:
    (dataset := folder / "samples.json").write_text(json.dumps(samples))
    text = ["--dataset", dataset, "--nsamples", len(samples), "--seqlen", LENGTH]
    output = ["--format", f"gguf:{type_name}", "--output_dir", folder / type_name]
    peers_run = run(*shlex.split(args.auto_round), "--model", args.model, *output, *text)
    (peers,), ours = (folder / type_name).rglob("*.gguf"), folder / f"{type_name}.gguf"
    same_text = ["--calibrate", args.calibration, "--chunks", len(samples)]
    own_run = run(*GGSMITH, "convert", args.model, "-o", ours, "--type", type_name, *same_text)
    peer, own = ggsmith.compare(args.model, [peers, ours], args.text, chunks=args.chunks)["files"]
    return {
        "AutoRound's seconds": peers_run.seconds,
        "AutoRound's KL divergence": peer["kl_divergence"],
        "time / AutoRound's": own_run.seconds / peers_run.seconds,
        "KL divergence / AutoRound's": own["kl_divergence"] / peer["kl_divergence"],
        "size / AutoRound's": own["bytes"] / peer["bytes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("calibration", type=Path, metavar="CALIBRATIONFILE")
    parser.add_argument("text", metavar="TEXTFILE", help="to judge by, from another source")
    parser.add_argument("--auto-round", required=True, metavar="COMMAND", help="with any flags of its own")
    parser.add_argument("--types", default="q2_k_s,q4_0", help="default %(default)s")
    parser.add_argument("--chunks", type=positive, default=32, help="of 512 tokens to judge by (default %(default)s)")
    args = parser.parse_args()
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as name:
        samples = _samples(args, Path(name))
        for type_name in args.types.split(","):
            own = _figures(args, type_name, samples, Path(name))
            figures |= {f"{type_name}: {label}": value for label, value in own.items()}
    print_table([figures])


if __name__ == "__main__":
    main()
