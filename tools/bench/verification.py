"""Verifies a random model with 256 experts and 262,144 tokens, under a memory limit that is far below its size.

Run it from the checkout, with ggsmith[verify] installed: python -m tools.bench.verification
"""

import argparse
import json
import tempfile
from pathlib import Path

from .random_checkpoints import Shapes, save_random
from .rounds import CHECKOUT, GGSMITH, positive, print_table, run

VOCAB, EXPERTS, HEAD_SIZE = 262_144, 256, 128


def _shapes(width: int, layers: int) -> Shapes:
    layer: Shapes = {f"self_attn.{x}_proj": (width, width) for x in "qkvo"}
    layer |= {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,), "mlp.gate": (EXPERTS, width)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    expert = {"gate_proj": (width // 4, width), "up_proj": (width // 4, width), "down_proj": (width, width // 4)}
    layer |= {f"mlp.experts.{i}.{name}": shape for i in range(EXPERTS) for name, shape in expert.items()}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCAB, width), "model.norm": (width,), "lm_head": (VOCAB, width)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _save(folder: Path, width: int, layers: int) -> None:
    config = {"model_type": "qwen3_moe", "vocab_size": VOCAB, "num_hidden_layers": layers}
    config |= {"hidden_size": width, "head_dim": HEAD_SIZE, "moe_intermediate_size": width // 4}
    config |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // HEAD_SIZE)
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 8, "norm_topk_prob": True}
    save_random(folder, config, _shapes(width, layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("threads", 2), ("width", 2048), ("layers", 4), ("limit-mb", 2000)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as name:
        folder, file = Path(name, "model"), Path(name, "model.gguf")
        _save(folder, args.width, args.layers)
        run(*GGSMITH, "convert", folder, "-o", file, "--type", "q4_0", "-t", args.threads)
        # The limit counts all memory but mapped files, whose pages the system takes back as it needs them.
        limited = ["prlimit", f"--data={args.limit_mb * 10**6}"]
        verified = run(*limited, *GGSMITH, "verify", folder, file, "--json", "-t", args.threads)
        sizes = {"Checkpoint, GB": folder / "model.safetensors", "Q4_0 file, GB": file}
        figures = {label: path.stat().st_size / 1e9 for label, path in sizes.items()}
    figures |= {
        "Limit, GB": args.limit_mb / 1000,
        "Peak RSS with the mapped file, GB": verified.peak_bytes / 1e9,
        "CPU time, s": verified.cpu_seconds,
        "KL divergence": json.loads(verified.output)["logits"]["kl_divergence"],
    }
    print_table([figures])


if __name__ == "__main__":
    main()
