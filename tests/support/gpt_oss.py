"""Tiny gpt-oss checkpoints in the published form: its field names, its tensor names, and experts in MXFP4."""

import json

import torch
import transformers

from .checkpoints import END, edit_weights, save_checkpoint

# As in gpt-oss-20b's config.json, which is in the layout of transformers 4 and has no dtype.
PUBLISHED = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "experts_per_token": 4,
    "num_experts_per_tok": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "initial_context_length": 4096,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "rms_norm_eps": 1e-5,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}
QUANTIZATION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
SMALL = {"vocab_size": 448, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2, "eos_token_id": END}
FEW_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 4}


def _with_random_blocks(weights):
    """transformers quantizes only on a GPU. Any bytes are valid codes, and these scales keep the weights' size."""
    for name in [name for name in weights if name.endswith("_proj")]:
        stack = weights.pop(name).float()
        experts, inputs, outputs = stack.shape
        blocks, exponent = (experts, outputs, inputs // 32), 127 + int(stack.std().log2().round()) - 2
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(exponent - 1, exponent + 2, blocks, dtype=torch.uint8)


def save_gpt_oss(folder, in_mxfp4, tokenizer=None, **changes):
    fields = PUBLISHED | SMALL | changes
    save_checkpoint(folder, tokenizer, **fields)
    if in_mxfp4:
        edit_weights(folder, _with_random_blocks)
        fields["quantization_config"] = QUANTIZATION
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def dequantized(folder):
    """The model of an MXFP4 checkpoint, as transformers decodes it."""
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()
