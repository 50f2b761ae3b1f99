"""Times a device on a random model of Llama 3 8B's shape: generation against the device's copy bandwidth, and a prompt
against transformers in BF16. Each round runs everything once. It needs no network, and 50 GB of disk.

Run it from the checkout, with ggsmith and transformers installed: python -m tools.bench.gpu --engine build
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM

import ggsmith

from .engine import work_per_token
from .random_checkpoints import llama_shapes, save_random
from .rounds import CHECKOUT, positive, print_table, run

HEAD_SIZE, HEADS_PER_KV_HEAD = 128, 4
TRIALS = 3


def _save(folder: Path, args: argparse.Namespace) -> Path:
    tokenizer = Tokenizer(
        models.BPE({each: i for i, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    heads, hidden = args.width // HEAD_SIZE, args.width * 7 // 2
    config = {"model_type": "llama", "vocab_size": args.vocab, "max_position_embeddings": 8192}
    config |= {"hidden_size": args.width, "intermediate_size": hidden, "num_hidden_layers": args.layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads // HEADS_PER_KV_HEAD}
    shapes = llama_shapes(args.width, args.layers, args.vocab, hidden, args.width // HEADS_PER_KV_HEAD)
    save_random(
        folder / "model", config, shapes | {"lm_head.weight": (args.vocab, args.width)}, folder / "tokenizer.json"
    )
    return folder / "model"


def _least_seconds(work: Callable[[], Any], place: str) -> float:
    """The first trial only warms up."""
    seconds = []
    for _ in range(1 + TRIALS):
        start = time.perf_counter()
        work()
        getattr(torch, place).synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def _rate(file: Path, args: argparse.Namespace, prompt: int, generate: int) -> float:
    flags = ["-dev", args.device, "-ngl", "all", "-p", prompt, "-n", generate, "-r", TRIALS, "-o", "json"]
    (test,) = json.loads(run(args.engine / "bin/ggsmith-bench", "-m", file, *flags).output)
    return float(max(test["samples_ts"]))


def _round(files: dict[str, Path], peer: Any, place: str, args: argparse.Namespace) -> dict[str, float]:
    source = torch.rand(args.copy_mb * 2**20 // 4, device=place)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / _least_seconds(lambda: target.copy_(source), place)  # read and written
    ids = torch.randint(args.vocab, (1, args.prompt), device=place)
    with torch.inference_mode():
        peers_rate = args.prompt / _least_seconds(lambda: peer(ids, logits_to_keep=1), place)
    figures = {"Copy bandwidth, GB/s": bandwidth / 1e9, "transformers: prompt, tokens/s": peers_rate}
    for name, file in files.items():
        generation, prompt = _rate(file, args, 0, args.generate), _rate(file, args, args.prompt, 0)
        read = generation * work_per_token(ggsmith.inspect(file)).generation_bytes
        figures[f"{name}: generation, tokens/s"] = generation
        figures[f"{name}: generation, % of the copy bandwidth"] = 100 * read / bandwidth
        figures[f"{name}: prompt, tokens/s"] = prompt
        figures[f"{name}: prompt / transformers'"] = prompt / peers_rate
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, default=CHECKOUT / "build", help="a build folder with the back end")
    parser.add_argument("--device", default="CUDA0", help="torch runs on its first GPU, or beside SYCL on the CPU")
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0", "q4_k_m"], help="of our files")
    sizes = {
        "rounds": 3,
        "prompt": 2048,
        "generate": 128,
        "width": 4096,
        "layers": 32,
        "vocab": 128256,
        "copy-mb": 4096,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    place = "cuda" if args.device.startswith("CUDA") else "cpu"
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as folder:
        model = _save(Path(folder), args)
        files = {name: ggsmith.convert(model, Path(folder, f"{name}.gguf"), type=name) for name in args.types}
        peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(place)
        rounds = [_round(files, peer, place, args) for _ in range(args.rounds)]
    print(f"{args.device}, with {args.layers} layers of width {args.width}. Each rate is the best of {TRIALS}.\n")
    print_table(rounds)


if __name__ == "__main__":
    main()
