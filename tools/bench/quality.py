"""Compares the KL divergence of our quantized files and of llama-quantize's, with and without calibration.

Run it from the checkout, with ggsmith[verify] installed:
python -m tools.bench.quality MODEL CALIBRATIONFILE TEXTFILE FOLDER --peer PATH/bin
The files stay in FOLDER, one folder for each method, and a second run makes only those that are missing.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import ggsmith

from .rounds import GGSMITH, positive, run

TYPES = "q2_k,q3_k_s,q3_k_m,q3_k_l,iq4_xs,iq4_nl,q4_0,q4_k_s,q4_k_m,q4_1,q5_0,q5_k_s,q5_k_m,q5_1,q6_k,q8_0"
IMATRIX_TYPES = "iq1_s,iq1_m,iq2_xxs,iq2_xs,iq2_s,iq2_m,q2_k_s,iq3_xxs,iq3_xs,iq3_s,iq3_m"
CALIBRATED_TYPES = "q3_k_m,q4_0,q4_k_m"

Files = dict[str, list[Path]]  # for each type, the peer's file and then ours


def made(path: Path, command: Callable[[Path], list[object]]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished.gguf")
        path.with_suffix(".seconds").write_text(str(run(*command(unfinished)).seconds))
        unfinished.replace(path)
    return path


def seconds_for(path: Path) -> float:
    return float(path.with_suffix(".seconds").read_text())


class Maker:
    def __init__(self, args: argparse.Namespace) -> None:
        self._folder, self._peer, self._text = args.folder, args.peer, args.calibration
        self.source = made(
            self._folder / "f16.gguf", lambda out: [*GGSMITH, "convert", args.model, "--type", "f16", "-o", out]
        )

    def _file(self, method: str, type_name: str, *command: object) -> Path:
        return made(self._folder / method / f"{type_name}.gguf", lambda out: [*command, self.source, out, type_name])

    def plain(self, type_name: str) -> list[Path]:
        return [
            self._file("llama-quantize", type_name, self._peer / "llama-quantize"),
            self._file("ggsmith", type_name, *GGSMITH, "quantize"),
        ]

    def with_imatrix(self, type_name: str) -> list[Path]:
        measuring = [self._peer / "llama-imatrix", "-m", self.source, "-f", self._text, "-c", 512, "--no-ppl", "-o"]
        imatrix = made(self._folder / "imatrix.gguf", lambda out: [*measuring, out])
        return [
            self._file("llama-quantize --imatrix", type_name, self._peer / "llama-quantize", "--imatrix", imatrix),
            self._file("ggsmith --imatrix", type_name, *GGSMITH, "quantize", "--imatrix", imatrix),
        ]

    def calibrated(self, type_name: str) -> list[Path]:
        peers, same_imatrix = self.with_imatrix(type_name)
        ours = [*GGSMITH, "quantize", "--calibrate", self._text, "--chunks", 64]
        return [
            peers,
            same_imatrix,
            self._file("ggsmith --calibrate", type_name, *ours),
            self._file("ggsmith --calibrate --size", type_name, *ours, "--size", peers.stat().st_size),
        ]


def own_divergences(args: argparse.Namespace, paths: list[Path], plot: Path | None = None) -> dict[Path, float]:
    report = ggsmith.compare(args.model, paths, args.text, chunks=args.chunks, plot=plot, force=True)
    return {path: row["kl_divergence"] for path, row in zip(paths, report["files"], strict=True)}


def _printed_divergence(command: list[object]) -> float:
    """The peer logs from a thread and exits without waiting for it, so on a busy machine a run may lose its result."""
    for _ in range(10):
        done = run(*command)
        if found := re.search(r"Mean +KLD: +(\S+)", done.output + done.log):
            return float(found[1])
    raise SystemExit(f"error: {command[0]} printed no KL divergence:\n{done.log[-2000:]}")


def peers_divergences(args: argparse.Namespace, source: Path, paths: list[Path]) -> dict[Path, float]:
    with tempfile.NamedTemporaryFile() as logits:
        command = [
            args.peer / "llama-perplexity",
            "-c",
            512,
            "--chunks",
            args.chunks,
            "--kl-divergence-base",
            logits.name,
        ]
        run(*command, "-m", source, "-f", args.text)
        return {path: _printed_divergence([*command, "-m", path, "--kl-divergence"]) for path in paths}


def print_ratios(title: str, files: Files, divergences: dict[Path, float]) -> None:
    peer, *methods = (path.parent.name for path in next(iter(files.values())))
    print(f"\n{title}\n\n| Type | MB | {peer} | {' | '.join(f'{method} / that' for method in methods)} |")
    print("|---|" + "---:|" * (2 + len(methods)))
    for type_name, (peers, *ours) in files.items():
        ratios = " | ".join(f"{divergences[path] / divergences[peers]:.3f}" for path in ours)
        print(f"| {type_name} | {peers.stat().st_size / 1e6:.1f} | {divergences[peers]:.3g} | {ratios} |", flush=True)


def print_speeds(files: Files) -> None:
    print("\n| Type | llama-quantize, s | Speed / that | Bytes more |\n|---|---:|---:|---:|")
    for type_name, (peers, ours) in files.items():
        speed, more = seconds_for(peers) / seconds_for(ours), ours.stat().st_size - peers.stat().st_size
        print(f"| {type_name} | {seconds_for(peers):.1f} | {speed:.1f} | {more} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("calibration", metavar="CALIBRATIONFILE", help="up to 32,768 tokens, so that both read it all")
    parser.add_argument("text", metavar="TEXTFILE", help="to judge by, from another source")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--peer", type=Path, required=True, metavar="DIR", help="with llama.cpp's programs")
    parser.add_argument("--types", default=TYPES, help="default: all")
    parser.add_argument("--imatrix-types", default=IMATRIX_TYPES, help="default: the codebook types, and q2_k_s")
    parser.add_argument("--calibrated-types", default=CALIBRATED_TYPES, help="default %(default)s")
    parser.add_argument("--chunks", type=positive, default=8, help="of 512 tokens to judge by (default %(default)s)")
    parser.add_argument("--second-judge", action="store_true", help="judge with llama-perplexity too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="of the files with calibration")
    args = parser.parse_args(arguments)
    maker = Maker(args)
    if plain := {name: maker.plain(name) for name in args.types.split(",") if name}:
        paths = [path for each in plain.values() for path in each]
        print_ratios("Without calibration", plain, own_divergences(args, paths))
    if weighted := {name: maker.with_imatrix(name) for name in args.imatrix_types.split(",") if name}:
        paths = [path for each in weighted.values() for path in each]
        print_ratios("With the same imatrix", weighted, own_divergences(args, paths))
        print_speeds(weighted)
    if calibrated := {name: maker.calibrated(name) for name in args.calibrated_types.split(",") if name}:
        paths = [path for each in calibrated.values() for path in each]
        print_ratios("With calibration", calibrated, own_divergences(args, paths, args.plot))
        if args.second_judge:
            print_ratios("The same by llama-perplexity", calibrated, peers_divergences(args, maker.source, paths))


if __name__ == "__main__":
    main()
