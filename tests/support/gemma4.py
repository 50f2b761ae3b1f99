"""Gemma 4 in its published shapes and layouts, and in the layouts of llama.cpp's converter."""

import json
import re

import numpy as np
import torch

from .checkpoints import edit_json, edit_weights, pieces_tokenizer, save_checkpoint
from .families import EVERY_FEATURE
from .files import metadata_of, rewrite, weights_of

_REAL_HEADS = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0, "sliding_window": 24}
_SMALL = _REAL_HEADS | {"num_attention_heads": 8, "vocab_size_per_layer_input": 448, "num_kv_shared_layers": 3}
_SMALL |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
_LARGE = _REAL_HEADS | {"attention_k_eq_v": True, "layer_types": ["sliding_attention", "full_attention"]}
_LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "hidden_size_per_layer_input": 0}
# The heads and features of each published size, in a model with few and narrow layers.
SIZES = {
    "E2B": _SMALL | {"num_key_value_heads": 1, "use_double_wide_mlp": True},
    "E4B": _SMALL | {"num_key_value_heads": 2},
    "12B": _LARGE | {"model_type": "gemma4_unified_text", "num_global_key_value_heads": 1},
    "26B-A4B": _LARGE
    | {"num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 32},
    "31B": _LARGE | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
}


def save_size(folder, size):
    """Gemma 4 does not scale its scores. The gains of K do, or a head of 512 would attend to one token alone."""

    def scale_keys(weights):
        for name in [name for name in weights if name.endswith("k_norm.weight")]:
            weights[name] *= 2 / len(weights[name]) ** 0.5

    save_checkpoint(folder, pieces_tokenizer(spaces="gemma"), **{"model_type": "gemma4_text"} | SIZES[size])
    edit_weights(folder, scale_keys)
    return folder


def as_published(folder):
    """Wraps the checkpoint with every feature in towers, with the first release's fields and tensors."""

    def wrap_weights(weights):
        for name in [name for name in weights if re.search(r"layers\.[01]\.self_attn\.[kv]_", name)]:
            weights[name.replace(".0.", ".2.").replace(".1.", ".3.")] = weights[name].clone()
        for name in list(weights):
            weights[name.replace("model.", "model.language_model.", 1)] = weights.pop(name)
        for tower in ("vision_tower", "embed_vision", "audio_tower", "embed_audio"):
            weights[f"model.{tower}.embedding_projection.weight"] = torch.ones(2, 2)

    def wrap_config(config):
        del config["per_layer_config"]
        text = config | {name: EVERY_FEATURE["gemma4_text"][name] for name in global_fields}
        config.clear()
        config |= {"model_type": "gemma4", "text_config": text, "tie_word_embeddings": True}

    global_fields = ("global_head_dim", "num_global_key_value_heads")
    assert not json.loads((folder / "config.json").read_text()).keys() & set(global_fields)
    edit_weights(folder, wrap_weights)
    edit_json(folder / "config.json", wrap_config)
    return folder


def as_llama_cpp_writes(file, target, fuses_qkv=False):
    """Of our F32 file with every feature. Its converter fuses the experts' gate and up, keeps the K and V of layers
    that share a cache, and with --fuse-qkv joins Q, K and V where a layer has all three."""
    weights, changed = weights_of(file), {}
    for layer in range(4):
        prefix, writer = f"blk.{layer}.", f"blk.{layer % 2}."
        gate, up = (f"{prefix}ffn_{part}_exps.weight" for part in ("gate", "up"))
        changed |= {gate: None, up: None, f"{prefix}ffn_gate_up_exps.weight": np.hstack([weights[gate], weights[up]])}
        for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
            if writer + name in weights:
                changed[prefix + name] = weights[writer + name]
        if fuses_qkv and f"{prefix}attn_v.weight" in changed:
            names = [f"{prefix}attn_{part}.weight" for part in "qkv"]
            changed[f"{prefix}attn_qkv.weight"] = np.vstack([(weights | changed)[name] for name in names])
            changed |= dict.fromkeys(names)
    own_keys = {key: None for key in metadata_of(file) if "ggsmith" in key or key.endswith(("_ids", ".pre"))}
    return rewrite(file, target, own_keys, {name: None if a is None else (a, None) for name, a in changed.items()})
