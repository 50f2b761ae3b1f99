"""Phi-3, and the Phi-3.5 and Phi-4 text models that share its layout."""

from ..checkpoint.config import Config, Size
from .common.family import Description, Family
from .common.parts import SWIGLU, norms, require_even_split, rms_epsilon
from .common.rope import describe_rope, kind_field, rope_settings
from .common.sizes import Sizes
from .common.weight import Weight, module
from .common.windows import window_unknown_to_llama_cpp


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    qkv_width = sizes.of_heads(sizes.heads + 2 * sizes.kv_heads)
    gate_and_up = Size(2 * sizes.hidden, f"2 x intermediate_size {sizes.hidden}")
    return [
        *norms(sizes),
        *module("self_attn.qkv_proj", "attn_qkv", (qkv_width, sizes.width)),
        *module("self_attn.o_proj", "attn_output", (sizes.width, sizes.of_heads(sizes.heads))),
        *module("mlp.gate_up_proj", "ffn_up", (gate_and_up, sizes.width)),
        *module("mlp.down_proj", "ffn_down", (sizes.width, sizes.hidden)),
    ]


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    settings = rope_settings(sizes.config)
    if settings.get(kind_field(settings)) in ("su", "yarn"):  # LongRoPE's first names
        settings = Config(settings.path, settings.fields | {"rope_type": "longrope"})
    rope, tensors = describe_rope(sizes, ("default", "longrope"), settings, may_be_partial=True)
    return rms_epsilon(sizes) | rope | window_unknown_to_llama_cpp(sizes), tensors


PHI3 = Family(
    architecture="phi3",
    model_type="phi3",
    layer=_layer,
    describe=_describe,
    defaults={
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    },
    fixed=SWIGLU,
)
