from .family import Family, Weight

_ATTENTION, _MLP = "model.layers.{}.self_attn", "model.layers.{}.mlp"

LLAMA = Family(
    architecture="llama",
    model_types=("llama",),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False},
    fixed={"hidden_act": ("silu", "swish"), "sliding_window": (), "is_causal": (True,)},
    embedding=Weight("model.embed_tokens", "token_embd", ("vocab", "width")),
    layer=(
        Weight("model.layers.{}.input_layernorm", "blk.{}.attn_norm", ("width",)),
        Weight(f"{_ATTENTION}.q_proj", "blk.{}.attn_q", ("q", "width"), "attention_bias", adjacent_rope_pairs=True),
        Weight(f"{_ATTENTION}.k_proj", "blk.{}.attn_k", ("kv", "width"), "attention_bias", adjacent_rope_pairs=True),
        Weight(f"{_ATTENTION}.v_proj", "blk.{}.attn_v", ("kv", "width"), "attention_bias"),
        Weight(f"{_ATTENTION}.o_proj", "blk.{}.attn_output", ("width", "q"), "attention_bias"),
        Weight("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm", ("width",)),
        Weight(f"{_MLP}.gate_proj", "blk.{}.ffn_gate", ("hidden", "width"), "mlp_bias"),
        Weight(f"{_MLP}.up_proj", "blk.{}.ffn_up", ("hidden", "width"), "mlp_bias"),
        Weight(f"{_MLP}.down_proj", "blk.{}.ffn_down", ("width", "hidden"), "mlp_bias"),
    ),
    final_norm=Weight("model.norm", "output_norm", ("width",)),
    output=Weight("lm_head", "output", ("vocab", "width")),
    ignored_suffixes=(".rotary_emb.inv_freq",),
)
