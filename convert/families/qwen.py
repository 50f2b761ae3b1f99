"""Qwen2, the text model of Qwen2-VL, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from ..checkpoint.config import Config
from ..checkpoint.tensor import Weights
from ..gguf.writer import Metadata
from .family import Family
from .parts import EXPERTS, HEAD_NORMS, NORMS, SWIGLU, attention, feed_forward, require_even_split, rms_epsilon
from .rope import describe_rope, kind_field, rope_settings
from .sizes import MAX_LAYERS, Sizes
from .windows import sliding_layers, window_unknown_to_llama_cpp


def _describe(sizes: Sizes, rope: Config | None = None) -> tuple[Metadata, Weights]:
    keys, tensors = describe_rope(sizes, ("default", "linear", "yarn"), rope)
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


def _describe_with_sections(sizes: Sizes) -> tuple[Metadata, Weights]:
    """M-RoPE shares the pairs out among time, row and column. GGUF has a fourth section."""
    require_even_split(sizes)
    rope = rope_settings(sizes.config)
    sections = rope.get("mrope_section", [16, 24, 24])
    if not (
        isinstance(sections, list)
        and len(sections) == 3
        and all(type(n) is int and n >= 0 for n in sections)
        and 2 * sum(sections) == sizes.head
    ):
        raise rope.refusal("mrope_section", f"Set it to three whole numbers that add up to {sizes.head // 2}.")
    if rope.get(kind_field(rope)) == "mrope":
        rope = Config(rope.path, rope.fields | {"rope_type": "default"})
    keys, tensors = _describe(sizes, rope)
    return keys | {"rope.dimension_sections": [*sections, 0]}, tensors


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

QWEN2_VL_TEXT = replace(
    QWEN2,
    architecture="qwen2vl",
    model_type="qwen2_vl_text",
    describe=_describe_with_sections,
    defaults=_DEFAULTS
    | {
        "vocab_size": 152064,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
    },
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
