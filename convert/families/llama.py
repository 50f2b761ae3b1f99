"""Llama 1 to 3, and Mistral and Mixtral, which GGUF counts as `llama` too."""

from dataclasses import replace

from ..checkpoint.tensor import Weights
from ..gguf.writer import Metadata
from .family import Family
from .parts import EXPERTS, NORMS, SWIGLU, attention, feed_forward, rms_epsilon
from .rope import describe_rope
from .sizes import Sizes
from .windows import window_unknown_to_llama_cpp


def _describe(sizes: Sizes) -> tuple[Metadata, Weights]:
    rope, tensors = describe_rope(sizes)
    return rms_epsilon(sizes) | rope | window_unknown_to_llama_cpp(sizes), tensors


LLAMA = Family(
    architecture="llama",
    model_type="llama",
    layer=(*NORMS, *attention("attention_bias", "attention_bias", adjacent_pairs=True), *feed_forward("mlp_bias")),
    describe=_describe,
    defaults={"vocab_size": 32000, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    fixed=SWIGLU,
)

_MISTRAL_DEFAULTS = {**LLAMA.defaults, "max_position_embeddings": 131072, "num_key_value_heads": 8}

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    layer=(*NORMS, *attention(adjacent_pairs=True), *feed_forward()),
    defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
    fixed=SWIGLU | {"layer_types": ()},  # with them, transformers loads another family
)

MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    layer=(*NORMS, *attention(adjacent_pairs=True), *EXPERTS),
    defaults=_MISTRAL_DEFAULTS
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    aliases={"num_local_experts": "num_experts"},
    renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
)
