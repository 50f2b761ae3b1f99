"""Gemma and Gemma 2."""

from dataclasses import replace

from ..gguf.writer import Metadata
from .common.family import Description, Family
from .common.parts import TANH_GELUS, attention, feed_forward, rms_epsilon, zero_centred_norm
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import Sizes
from .common.weight import Weight, scaled
from .common.windows import PATTERN_KEY, all_but_every, periodic_windows, sliding_layers

USUAL_PERIOD, LAYERS_OF_27B = 2, 46
NO_CAP = 2.0**24  # llama.cpp always caps in Gemma 2. This one changes no value under 4,000
_FIXED = {"attention_bias": (False,), "use_bidirectional_attention": (False,), "tie_word_embeddings": (True,)}


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *zero_centred_norm("input_layernorm", "attn_norm", sizes.width),
        *attention(sizes),
        *zero_centred_norm("post_attention_layernorm", "ffn_norm", sizes.width),
        *feed_forward(sizes),
    ]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES)
    return rms_epsilon(sizes) | keys, tensors


GEMMA = Family(
    architecture="gemma",
    model_type="gemma",
    layer=_layer,
    after_layers=lambda sizes: zero_centred_norm("model.norm", "output_norm", sizes.width),
    describe=_describe,
    defaults={
        "vocab_size": 256000,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": True,
    },
    fixed={**_FIXED, "hidden_act": (*TANH_GELUS, "gelu")},  # the first configs say gelu, and mean the tanh form
)


def _second_layer(sizes: Sizes, index: int) -> list[Weight]:
    """llama.cpp guesses query_pre_attn_scalar from the sizes. Q makes up for any difference."""
    guess = sizes.width // sizes.heads if sizes.layers == LAYERS_OF_27B else sizes.head
    queries, *others = attention(sizes)
    return [
        *zero_centred_norm("input_layernorm", "attn_norm", sizes.width),
        scaled(queries, (guess / sizes.config.real("query_pre_attn_scalar")) ** 0.5),
        *others,
        *zero_centred_norm("post_attention_layernorm", "post_attention_norm", sizes.width),
        *zero_centred_norm("pre_feedforward_layernorm", "ffn_norm", sizes.width),
        *feed_forward(sizes),
        *zero_centred_norm("post_feedforward_layernorm", "post_ffw_norm", sizes.width),
    ]


def _describe_second(sizes: Sizes) -> Description:
    keys, tensors = _describe(sizes)
    caps: Metadata = {
        name: sizes.config.real(name, NO_CAP) for name in ("attn_logit_softcapping", "final_logit_softcapping")
    }
    layers = sliding_layers(sizes, all_but_every(USUAL_PERIOD, sizes.layers))
    return keys | caps | periodic_windows(sizes, layers, USUAL_PERIOD), tensors


GEMMA2 = replace(
    GEMMA,
    architecture="gemma2",
    model_type="gemma2",
    layer=_second_layer,
    describe=_describe_second,
    assumed=lambda sizes: {PATTERN_KEY: USUAL_PERIOD},
    llama_cpp_has_window=True,
    defaults={
        **GEMMA.defaults,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    fixed={**_FIXED, "hidden_activation": TANH_GELUS},
)
