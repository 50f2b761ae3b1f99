"""Checkpoints with a layer for multi-token prediction, and what transformers' own such layer drafts for them."""

import re

import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from .checkpoints import edit_weights
from .families import save_family
from .judges import answer_of
from .qwen import save_as_published

_QWEN_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "post_norm"}
_GLM_NAMES = {"eh_proj": "eh_proj", "enorm": "enorm", "hnorm": "hnorm", "shared_head.norm": "post_norm"}


def add_numbered_mtp_layer(weights, number=3):
    """As DeepSeek and GLM number it, with its copies of the embedding and the output matrix."""
    last, own = f"model.layers.{number - 1}.", f"model.layers.{number}."
    weights |= {name.replace(last, own): each.flip(0) for name, each in weights.items() if name.startswith(last)}
    table = weights["model.embed_tokens.weight"]
    weights |= {f"{own}{name}.weight": table.clone() for name in ("embed_tokens", "shared_head.head")}
    weights |= {f"{own}{name}.weight": 1 + table[i] for i, name in enumerate(("enorm", "hnorm", "shared_head.norm"))}
    weights[f"{own}eh_proj.weight"] = torch.cat([table[:64], table[64:128]], 1)


def save_with_mtp(folder, model_type):
    if model_type != "glm4_moe":
        return save_as_published(folder, model_type)
    edit_weights(save_family(folder, model_type), add_numbered_mtp_layer)
    return folder


def _stack_experts(weights):
    count = len(weights.get("mtp_block.mlp.gate.weight", ()))
    if count:
        gate, up, down = (
            torch.stack([weights.pop(f"mtp_block.mlp.experts.{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        weights["mtp_block.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights["mtp_block.mlp.experts.down_proj"] = down
    return weights


def _layer_weights(folder, number):
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        found = re.fullmatch(rf"(?:mtp\.(?:layers\.0\.)?|model\.layers\.{number}\.)(.*)\.(\w+)", name)
        if found and found[1] not in ("embed_tokens", "shared_head.head"):
            weights[f"{(_QWEN_NAMES | _GLM_NAMES).get(found[1], f'mtp_block.{found[1]}')}.{found[2]}"] = tensor
    return _stack_experts(weights)


class MtpJudge:
    """It keeps no cache, and so runs every token again for each that it drafts."""

    def __init__(self, folder):
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        decoder = self._model.model
        like = max(i for i, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
        self._layer = MtpLayer(decoder.config, type(decoder.layers[like]), type(decoder.norm), like).eval()
        self._layer.load_state_dict(_layer_weights(folder, len(decoder.layers)))

    def hidden_states(self, ids):
        return answer_of(self._model.model, ids, "last_hidden_state")[None]

    @torch.no_grad()
    def draft(self, ids, hidden, count):
        """The tokens that follow `ids`. A token goes in with the hidden state of the one before it."""
        decoder, ids, hidden = self._model.model, list(ids), hidden[:, : len(ids) - 1]
        for _ in range(count):
            embedded, positions = decoder.embed_tokens(torch.tensor([ids[1:]])), torch.arange(1, len(ids))[None]
            axes = positions.expand(3, 1, -1) if hasattr(decoder.rotary_emb, "mrope_section") else positions
            mask = torch.full((1, 1, len(ids) - 1, len(ids) - 1), -torch.inf).triu(1)
            own = self._layer(embedded, hidden, decoder.rotary_emb(embedded, axes), mask, positions, None)[:, -1:]
            ids.append(int(self._model.lm_head(own).argmax()))
            hidden = torch.cat([hidden, own], 1)
        return ids[-count:]
