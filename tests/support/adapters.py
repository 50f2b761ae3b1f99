"""Adapters, made and saved by PEFT."""

import copy

import peft
import pytest
import torch

PEFT_WARNINGS = pytest.mark.filterwarnings("ignore::Warning:peft", "ignore::UserWarning", "ignore::FutureWarning")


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
