"""Qwen3.5, Qwen3-Next and Qwen4 checkpoints, with the names, the layouts and the extra layer of the published ones."""

import json
import re

import torch

from .checkpoints import edit_json, edit_weights
from .families import save_family

# Fields of the published configs that transformers does not read.
UNREAD = {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
UNREAD |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}


def add_mtp_layer(weights):
    """It is shaped like a layer with attention."""
    chance = torch.Generator().manual_seed(3)
    prefix = next(name for name in weights if name.endswith("self_attn.q_proj.weight")).partition("self_attn")[0]
    shapes = {name.replace(prefix, "mtp.layers.0."): t.shape for name, t in weights.items() if name.startswith(prefix)}
    width = len(weights[f"{prefix}self_attn.o_proj.weight"])
    shapes["mtp.pre_fc_norm_embedding.weight"] = (width,)
    if mixer := {name.replace("model.", "mtp."): t.shape for name, t in weights.items() if "_mixer." in name}:
        shapes |= mixer | {f"mtp.fc_{name}.weight": (width, width) for name in ("embedding", "hidden")}
        shapes["mtp.pre_fc_norm_hidden.weight"] = mixer["mtp.hyper_connection_mixer.hc_norm.weight"]
    else:
        shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_hidden")}
        shapes["mtp.fc.weight"] = (width, 2 * width)
    weights |= {name: (0.2 * torch.randn(shape, generator=chance)).bfloat16() for name, shape in shapes.items()}


def _fuse_experts(weights):
    """Those of the mtp layer stay apart, as in Qwen3.5-35B-A3B."""
    for owner in {name.partition(".experts.")[0] for name in weights if re.match(r"model\..*\.experts\.\d", name)}:
        count = len(weights[f"{owner}.gate.weight"])
        gate, up, down = (
            torch.stack([weights.pop(f"{owner}.experts.{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        weights[f"{owner}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights[f"{owner}.experts.down_proj"] = down


def _wrap(weights):
    for name in [name for name in weights if name.startswith("model.") and "language_model" not in name]:
        weights[name.replace("model.", "model.language_model.", 1)] = weights.pop(name)


def _in_older_layout(config):
    rope = config.pop("rope_parameters")
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor")} | {"rope_scaling": rope}
    config["full_attention_interval"] = config.pop("layer_types").index("full_attention") + 1


def save_as_published(folder, model_type, **changes):
    """Qwen3.5 and Qwen4 get their wrapper, but no tower."""
    save_family(folder, model_type, **changes)
    edit_weights(folder, add_mtp_layer)
    if model_type == "qwen3_next":
        edit_json(folder / "config.json", _in_older_layout)
        return folder
    edit_weights(folder, _fuse_experts)
    edit_weights(folder, _wrap)
    inner = UNREAD | json.loads((folder / "config.json").read_bytes())
    inner["layer_types"] = [kind.replace("indexed", "full") for kind in inner["layer_types"]]
    outer = {"model_type": model_type.removesuffix("_text"), "tie_word_embeddings": inner["tie_word_embeddings"]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
    outer |= {"text_config": inner, "vision_config": tower | {"out_hidden_size": inner["hidden_size"]}}
    (folder / "config.json").write_text(json.dumps(outer))
    return folder
