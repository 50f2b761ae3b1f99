"""Times a checkpoint's way to Q4_K_M against llama.cpp's converter and llama-quantize, and compares the files.

Run it from the checkout, with ggsmith installed: python -m tools.bench.conversion --llama-quantize PATH
"""

import argparse
import math
import shlex
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from .rounds import CHECKOUT, GGSMITH, positive, print_table, run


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


def _round(args: argparse.Namespace, source: Path, f16: Path, ours: Path, theirs: Path) -> dict[str, float]:
    for path in (ours, theirs):
        path.unlink(missing_ok=True)
    peer = {}
    if args.peer_converter:
        f16.unlink()
        peer["Peer's converter, s"] = run(
            *shlex.split(args.peer_converter), source, "--outtype", "f16", "--outfile", f16
        ).seconds
    peer["llama-quantize from F16, s"] = run(args.llama_quantize, f16, theirs, "Q4_K_M", args.threads).seconds
    own = run(*GGSMITH, "convert", source, "-o", ours, "--type", "q4_k_m", "-t", args.threads)
    return peer | {
        "Checkpoint to Q4_K_M, s": own.seconds,
        "Speed / peer's": sum(peer.values()) / own.seconds,
        "Peak RSS, MB": own.peak_bytes / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-quantize", required=True, metavar="PATH", help="one that was built for this CPU")
    parser.add_argument(
        "--peer-converter", metavar="COMMAND", help="runs convert_hf_to_gguf.py; else it is not counted"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a hub id")
    for name, default in (("threads", 2), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    source = Path(args.model)
    if not source.is_dir():  # the peer's converter takes only a folder
        source = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as folder:
        f16, ours, theirs = (Path(folder, f"{name}.gguf") for name in ("f16", "ours", "theirs"))
        run(*GGSMITH, "convert", source, "-o", f16, "--type", "f16")  # also warms the file cache
        print_table([_round(args, source, f16, ours, theirs) for _ in range(args.rounds)])
        # Last, because a child's peak RSS starts from this process's.
        for name, path in (("Our file", ours), ("llama-quantize's", theirs)):
            print(f"{name}: {path.stat().st_size:,} bytes, weight error {weight_error(f16, path):.3%}")


if __name__ == "__main__":
    main()
