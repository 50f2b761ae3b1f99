"""Phi-3, and the Phi-3.5 and Phi-4 text models that share its layout."""

from ..checkpoint.config import Config
from ..checkpoint.tensor import Weights
from ..gguf.writer import Metadata
from .family import Family, Weight
from .parts import NORMS, SWIGLU, require_even_split, rms_epsilon
from .rope import describe_rope, kind_field, rope_settings
from .sizes import Sizes
from .windows import window_unknown_to_llama_cpp


def _describe(sizes: Sizes) -> tuple[Metadata, Weights]:
    require_even_split(sizes)
    settings = rope_settings(sizes.config)
    if settings.get(kind_field(settings)) in ("su", "yarn"):  # LongRoPE's first names
        settings = Config(settings.path, settings.fields | {"rope_type": "longrope"})
    rope, tensors = describe_rope(sizes, ("default", "longrope"), settings, may_be_partial=True)
    return rms_epsilon(sizes) | rope | window_unknown_to_llama_cpp(sizes), tensors


PHI3 = Family(
    architecture="phi3",
    model_type="phi3",
    layer=(
        *NORMS,
        Weight("self_attn.qkv_proj", "attn_qkv", ("qkv", "width")),
        Weight("self_attn.o_proj", "attn_output", ("width", "q")),
        Weight("mlp.gate_up_proj", "ffn_up", ("2 hidden", "width")),
        Weight("mlp.down_proj", "ffn_down", ("width", "hidden")),
    ),
    describe=_describe,
    defaults={"vocab_size": 32064, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e4},
    fixed=SWIGLU,
)
