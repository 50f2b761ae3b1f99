"""Adapters: those that PEFT makes and saves, and GGUF files of random pairs."""

import copy
import re

import gguf
import numpy as np
import peft
import pytest
import torch

import ggsmith

from .judges import F32_BOUND, answer_of, logit_error, source_model

PEFT_WARNINGS = pytest.mark.filterwarnings("ignore::Warning:peft", "ignore::UserWarning", "ignore::FutureWarning")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
NEMOTRONS_EXPERTS = ["experts.up_proj", "experts.down_proj"]


def save_trained(model, folder, config=None, saving=None, **options):
    """Noise stands in for training. Gives PEFT's model; `options` are LoraConfig's, and `saving` save_pretrained's."""
    usual = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, copy.deepcopy(config or peft.LoraConfig(**usual | options)))
    torch.manual_seed(2)
    with torch.no_grad():
        for trained in (parameter for parameter in model.parameters() if parameter.requires_grad):
            trained.add_(torch.randn_like(trained), alpha=0.05)
    model.save_pretrained(folder, **saving or {})
    return model.eval()


def save_adapter(base, folder, resized_to=None, **options):
    """Gives ids, among them the last tokens', and PEFT's logits."""
    model = source_model(base)
    torch.manual_seed(1)
    if resized_to:
        model.resize_token_embeddings(resized_to, mean_resizing=False)
    if model.config.model_type == "nemotron_h":  # where PEFT refuses to adapt Mamba's out_proj
        options |= {"target_modules": ["in_proj", "q_proj", "o_proj"], "target_parameters": NEMOTRONS_EXPERTS}
    rows = model.get_input_embeddings().num_embeddings
    ids = [*range(5, 390, 9), *range(rows - 4, rows)]
    before = answer_of(model, ids).numpy()
    after = answer_of(save_trained(model, folder, **options), ids).numpy()
    assert logit_error(before, after) > 100 * F32_BOUND
    return ids, after


def random_pairs(base, rank=4, dtype=np.float16, pattern=r"blk\.", size=0.1):
    """For the matrices of a GGUF file whose names start so."""
    generator, pairs = np.random.default_rng(rank), {}
    for tensor in ggsmith.inspect(base)["tensors"]:
        if re.match(pattern, tensor["name"]) and len(tensor["shape"]) > 1:
            columns, rows, *stack = tensor["shape"]
            for side, shape in (("a", (*stack, rank, columns)), ("b", (*stack, rows, rank))):
                pairs[f"{tensor['name']}.lora_{side}"] = generator.normal(0, size, shape).astype(dtype)
    return pairs


def write_adapter(path, tensors, keys=None):
    """A tensor that is None is left out."""
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"} | (keys or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
