"""A config for each family, with every feature on that it has."""

import shutil

import torch
import transformers

from .checkpoints import VOCAB, pieces_tokenizer, save_checkpoint
from .marks import slow

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 3.0}


def longrope(pairs, **more):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + i / 4 for i in range(pairs)],
        "long_factor": [2.0 + i for i in range(pairs)],
    } | more


def rope(scaling, **more):
    return {"rope_parameters": {"rope_theta": 300.0} | scaling | more}


_TIED_WITH_OWN_HEADS = {"tie_word_embeddings": True, "head_dim": 32}
_DELTA_NET = {"num_hidden_layers": 4, "full_attention_interval": 3, "head_dim": 32, "linear_conv_kernel_dim": 3}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
# With heads of 16, rounding to F32 alone moves transformers' logits by more than F32_BOUND.
_DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_SHARED_EXPERT = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 96}
_ROUTED = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "n_shared_experts": 2}
_ROUTED |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
_ROUTED |= {"routed_scaling_factor": 1.5}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 8}
_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 24}
_DEEPSEEK = _ROUTED | _LATENT | {"first_k_dense_replace": 2} | rope(YARN, mscale=1.0, mscale_all_dim=1.0)
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-3}
# Few heads would often give two blocks the score 0, and transformers breaks a tie in no fixed way.
QWEN4 = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 24}
QWEN4 |= {"indexer_compress_ratio": 4, "hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
QWEN4 |= {"ple_layer_ids": [2], "heads_per_ngram": 1, "ngram_vocab_size_base": 500, "split_ngram_parts": 3}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3}
MULTIPLIERS |= {"logits_scaling": 2.0, "attention_bias": True}
EVERY_FEATURE = {
    "llama": _TIED_WITH_OWN_HEADS | {"attention_bias": True, "mlp_bias": True} | rope(LLAMA3),
    "mistral": {"head_dim": 24, "sliding_window": 1024} | rope(YARN),
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32} | rope(LINEAR),
    "qwen2": {"tie_word_embeddings": True} | rope(YARN),
    "qwen3": _TIED_WITH_OWN_HEADS | rope(YARN, attention_factor=1.5),
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "head_dim": 32,
    }
    | rope(YARN),
    "qwen3_5_text": _DELTA_NET
    | {"tie_word_embeddings": True}
    | rope(YARN, partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | rope(YARN),
    "qwen4_exp_text": _DELTA_NET
    | _SHARED_EXPERT
    | QWEN4
    | rope(YARN, partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
    "gemma3_text": _TIED_WITH_OWN_HEADS
    | {"num_hidden_layers": 7, "sliding_window": 24, "query_pre_attn_scalar": 20, "final_logit_softcapping": 5.0}
    | {
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 5e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        }
    },
    "phi3": {"original_max_position_embeddings": 64} | rope(longrope(6), partial_rotary_factor=0.75),
    "gpt2": {"n_inner": 96, "layer_norm_epsilon": 0.01},
    "granite": MULTIPLIERS | {"mlp_bias": True} | _TIED_WITH_OWN_HEADS | rope(LLAMA3),
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 3, "sliding_window": 24}
    | _TIED_WITH_OWN_HEADS
    | rope(YARN),
    "smollm3": _TIED_WITH_OWN_HEADS | {"num_hidden_layers": 5} | rope(YARN),
    "gemma4_text": _TIED_WITH_OWN_HEADS
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
    | {"head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3, "moe_intermediate_size": 32}
    | {
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 5e2},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        }
    },
    "gemma": {"head_dim": 32} | rope(LINEAR),
    "gemma2": {"head_dim": 32, "num_hidden_layers": 3, "sliding_window": 24, "query_pre_attn_scalar": 20}
    | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}
    | rope(YARN),
    "olmo2": {"tie_word_embeddings": True} | rope(YARN),
    "olmo3": {"num_hidden_layers": 5, "sliding_window": 24}
    | {
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 300.0, "attention_factor": 1.3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        }
    },
    "ministral3": _TIED_WITH_OWN_HEADS
    | rope(
        YARN, factor=32.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
    ),
    "glm4": _TIED_WITH_OWN_HEADS | rope(YARN),
    "glm4_moe": _TIED_WITH_OWN_HEADS | _ROUTED | {"attention_bias": True, "use_qk_norm": True} | rope(YARN),
    "minimax_m2": _TIED_WITH_OWN_HEADS
    | {"num_local_experts": 5, "num_experts_per_tok": 2}
    | rope(YARN, partial_rotary_factor=0.5),
    "qwen2_moe": _SHARED_EXPERT | {"tie_word_embeddings": True} | rope(YARN),
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _ROUTED
    | _LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "tie_word_embeddings": True}
    | {"mlp_layer_types": ["dense", "dense", "sparse"]}
    | rope(YARN),
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.7, "conv_L_cache": 4} | rope(YARN),
    "lfm2_moe": _CONVOLUTIONS
    | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"routed_scaling_factor": 1.5, "tie_word_embeddings": False},
    "granitemoehybrid": MULTIPLIERS
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "rope"}
    | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16, "mamba_d_conv": 3}
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
    | _TIED_WITH_OWN_HEADS,
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention", "mamba", "moe"], "num_hidden_layers": 5, "head_dim": 32}
    | {"mamba_num_heads": 4, "mamba_head_dim": 40, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 96, "moe_latent_size": 32, "moe_intermediate_size": 96},
}
# For the long tests. The other families have most of what these have.
_ALIKE = ("qwen3_5_text", "qwen3_next", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text", "mixtral")
# Each of these is one of the others, with a few of its parts changed.
_VARIATIONS = (
    "gemma",
    "olmo2",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "qwen2_moe",
    "minimax_m2",
    "lfm2",
    "granitemoehybrid",
)
_ALIKE += (*_VARIATIONS, "gemma2", "olmo3", "ministral3", "lfm2_moe", "nemotron_h", "qwen4_exp_text")
QUICK_FAMILY_CASES = [slow(name) if name in (*_VARIATIONS, "qwen4_exp_text") else name for name in EVERY_FEATURE]
FAMILY_CASES = [slow(name) if name in _ALIKE else name for name in EVERY_FEATURE]
_SPACES = {"mistral": "first", "mixtral": "normalizer", "gemma3_text": "gemma", "phi3": "normalizer"}
_SPACES |= dict.fromkeys(("gemma", "gemma2", "gemma4_text"), "gemma")


def save_family(folder, model_type, **changes):
    tokenizer = pieces_tokenizer(spaces=_SPACES[model_type]) if model_type in _SPACES else None
    return save_checkpoint(folder, tokenizer, model_type=model_type, **EVERY_FEATURE[model_type] | changes)


def save_wrapped_gemma(folder, text_folder):
    """Gemma 3 with a tower, around the given text model."""
    inner = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(text_folder, folder))
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=inner.config.to_dict(), vision_config=tower | {"image_size": 32}, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).to(torch.bfloat16)
    whole.model.language_model.load_state_dict(inner.model.state_dict())
    whole.save_pretrained(folder)
    return folder
