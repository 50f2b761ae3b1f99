"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from ..weights.tensor import Weights
from ..writer import Metadata
from .family import Family
from .parts import EXPERTS, HEAD_NORMS, NORMS, SWIGLU, attention, feed_forward, require_even_split, rms_epsilon
from .rope import describe_rope
from .sizes import MAX_LAYERS, Sizes
from .windows import sliding_layers, window_unknown_to_llama_cpp


def _describe(sizes: Sizes) -> tuple[Metadata, Weights]:
    keys, tensors = describe_rope(sizes, ("default", "linear", "yarn"))
    if sizes.experts:
        keys["expert_feed_forward_length"] = sizes.hidden
    if sizes.config.flag("use_sliding_window", False):
        first = sizes.config.count("max_window_layers", MAX_LAYERS, lowest=0)
        layers = None if sizes.experts else sliding_layers(sizes, [i >= first for i in range(sizes.layers)])
        keys |= window_unknown_to_llama_cpp(sizes, layers)
    return rms_epsilon(sizes) | keys, tensors


def _describe_qwen2(sizes: Sizes) -> tuple[Metadata, Weights]:
    require_even_split(sizes)
    return _describe(sizes)


_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_DEFAULTS |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

QWEN2 = Family(
    architecture="qwen2",
    model_type="qwen2",
    layer=(*NORMS, *attention(qkv_bias=True), *feed_forward()),
    describe=_describe_qwen2,
    defaults=_DEFAULTS,
    fixed=SWIGLU,
)

QWEN3 = Family(
    architecture="qwen3",
    model_type="qwen3",
    layer=(*NORMS, *attention(), *HEAD_NORMS, *feed_forward()),
    describe=_describe,
    defaults=_DEFAULTS | {"head_dim": 128},
    fixed=SWIGLU | {"attention_bias": (False,)},
)

QWEN3_MOE = replace(
    QWEN3,
    architecture="qwen3moe",
    model_type="qwen3_moe",
    layer=(*NORMS, *attention(), *HEAD_NORMS, *EXPERTS),
    defaults=_DEFAULTS
    | {"num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": False},
    fixed={**QWEN3.fixed, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    aliases={"num_local_experts": "num_experts", "intermediate_size": "moe_intermediate_size"},
)
