"""Saves a checkpoint of any size with random BF16 weights, quickly and in little memory."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOISE_VALUES = 1_048_573  # they repeat; the number is a prime, so that rows do not

Shapes = dict[str, tuple[int, ...]]


def llama_shapes(width: int, layers: int, vocab: int, hidden: int, kv_width: int) -> Shapes:
    """With tied embeddings. `hidden` is the feed-forward's width."""
    layer: Shapes = {f"self_attn.{x}_proj": (kv_width if x in "kv" else width, width) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (vocab, width), "norm": (width,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def save_random(folder: Path, config: Mapping[str, object], shapes: Shapes, tokenizer: Path | None = None) -> None:
    """In pieces, because a child's peak RSS starts from this process's. Vectors are all ones."""
    folder.mkdir()
    shutil.copyfile(tokenizer or hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 0, **config}))
    entries, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    generator = np.random.default_rng(0)
    noise = generator.normal(0, 0.02, NOISE_VALUES).astype(ml_dtypes.bfloat16)
    with (folder / "model.safetensors").open("wb") as file:
        header = json.dumps(entries).encode()
        file.write(len(header).to_bytes(8, "little") + header)
        for shape in shapes.values():
            values = np.roll(noise, generator.integers(NOISE_VALUES)) if shape[1:] else np.ones(shape, noise.dtype)
            count = math.prod(shape)
            file.writelines(values[: count - done].tobytes() for done in range(0, count, len(values)))
