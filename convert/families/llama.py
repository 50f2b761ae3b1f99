"""Llama 1 to 3."""

from .common.family import Description, Family
from .common.parts import SWIGLU, attention, feed_forward, norms, rms_epsilon
from .common.rope import describe_rope
from .common.sizes import Sizes
from .common.weight import Weight
from .common.windows import window_unknown_to_llama_cpp


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    attention_bias = sizes.config.flag("attention_bias", False)
    return [
        *norms(sizes),
        *attention(sizes, qkv_bias=attention_bias, output_bias=attention_bias, permute=True),
        *feed_forward(sizes, bias=sizes.config.flag("mlp_bias", False)),
    ]


def _describe(sizes: Sizes) -> Description:
    rope, tensors = describe_rope(sizes)
    return rms_epsilon(sizes) | rope | window_unknown_to_llama_cpp(sizes), tensors


LLAMA = Family(
    architecture="llama",
    model_type="llama",
    layer=_layer,
    describe=_describe,
    defaults={"vocab_size": 32000, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    fixed=SWIGLU,
    unread=("sliding_window",),
)
