"""Measures the memory of calibrating a random model with Llama 3 8B's widths. More layers would take no more.

Run it from the checkout, with ggsmith[calibrate] installed: python -m tools.bench.calibration_memory TEXTFILE
"""

import argparse
import tempfile
from pathlib import Path

import ggsmith

from .random_checkpoints import llama_shapes, save_random
from .rounds import CHECKOUT, GGSMITH, positive, print_table, run

HEADS, KV_HEADS = 32, 8


def _save(folder: Path, width: int, vocab: int) -> None:
    hidden = width * 7 // 2
    config = {"model_type": "llama", "vocab_size": vocab, "num_hidden_layers": 1, "tie_word_embeddings": False}
    config |= {"hidden_size": width, "intermediate_size": hidden}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    shapes = llama_shapes(width, 1, vocab, hidden, width // HEADS * KV_HEADS)
    save_random(folder, config, shapes | {"lm_head.weight": (vocab, width)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", metavar="TEXTFILE", help="of 32,768 tokens or more, for the usual 64 chunks")
    for name, default in (("threads", 2), ("width", 4096), ("vocab", 128_256)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as name:
        folder, file = Path(name, "model"), Path(name, "model.gguf")
        _save(folder, args.width, args.vocab)
        done = run(*GGSMITH, "convert", folder, "-o", file, "--type=q2_k", "--calibrate", args.text, "-t", args.threads)
        chunks = ggsmith.inspect(file)["metadata"]["quantize.imatrix.chunks_count"]
    print_table([{"Chunks": chunks, "Peak RSS, GB": done.peak_bytes / 1e9, "Seconds": done.seconds}])


if __name__ == "__main__":
    main()
