"""Measures how conversion's time and memory grow with the checkpoint, on two random Llamas, one ten times the other.

Each round converts both. Run it from the checkout, with ggsmith installed: python -m tools.bench.scaling
"""

import argparse
import json
import math
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

from .rounds import CHECKOUT, GGSMITH, positive, print_table, run

TOKENIZER, VOCAB, HEAD_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 64
NOISE_VALUES = 1 << 20


def _shapes(width: int, layers: int) -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": (width, width) for x in "qkvo"}
    layer |= {
        "mlp.gate_proj": (4 * width, width),
        "mlp.up_proj": (4 * width, width),
        "mlp.down_proj": (width, 4 * width),
    }
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    return {
        f"model.{name}.weight": shape
        for name, shape in (shapes | {"embed_tokens": (VOCAB, width), "norm": (width,)}).items()
    }


def _weights(width: int, layers: int) -> int:
    return sum(map(math.prod, _shapes(width, layers).values()))


def _save(folder: Path, width: int, layers: int) -> None:
    """In pieces, because a child's peak RSS starts from this process's."""
    folder.mkdir()
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    config = {"model_type": "llama", "vocab_size": VOCAB, "tie_word_embeddings": True, "eos_token_id": 0}
    config |= {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // HEAD_SIZE}
    (folder / "config.json").write_text(json.dumps(config))
    entries, size = {}, 0
    for name, shape in _shapes(width, layers).items():
        end = size + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    noise = np.random.default_rng(0).normal(0, 0.02, NOISE_VALUES).astype(ml_dtypes.bfloat16).tobytes()
    with (folder / "model.safetensors").open("wb") as file:
        header = json.dumps(entries).encode()
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(noise[: size - done] for done in range(0, size, len(noise)))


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
