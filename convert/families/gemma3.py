"""Gemma 3's text model."""

from ..gguf.writer import Metadata
from .common.family import Description, Family
from .common.parts import TANH_GELUS, attention, feed_forward, rms_epsilon, zero_centred_norm
from .common.rope import describe_rope, layer_rope_settings
from .common.sizes import MAX_LAYERS, Sizes
from .common.weight import Weight
from .common.windows import PATTERN_KEY, all_but_every, periodic_windows, sliding_layers

USUAL_PERIOD, LAYERS_OF_27B = 6, 62


def _query_factor(sizes: Sizes) -> float:
    """llama.cpp guesses query_pre_attn_scalar from the sizes. The norm of Q makes up for any difference."""
    guess = sizes.width // sizes.heads if sizes.layers == LAYERS_OF_27B else sizes.head
    return float((guess / sizes.config.real("query_pre_attn_scalar")) ** 0.5)


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *zero_centred_norm("input_layernorm", "attn_norm", sizes.width),
        *attention(sizes),
        *zero_centred_norm("self_attn.q_norm", "attn_q_norm", sizes.head, _query_factor(sizes)),
        *zero_centred_norm("self_attn.k_norm", "attn_k_norm", sizes.head),
        *zero_centred_norm("post_attention_layernorm", "post_attention_norm", sizes.width),
        *zero_centred_norm("pre_feedforward_layernorm", "ffn_norm", sizes.width),
        *feed_forward(sizes),
        *zero_centred_norm("post_feedforward_layernorm", "post_ffw_norm", sizes.width),
    ]


def _window(sizes: Sizes) -> Metadata:
    stated_period = sizes.config.count("sliding_window_pattern", MAX_LAYERS + 1, USUAL_PERIOD)
    return periodic_windows(sizes, sliding_layers(sizes, all_but_every(stated_period, sizes.layers)), USUAL_PERIOD)


def _describe(sizes: Sizes) -> Description:
    config = sizes.config
    full = layer_rope_settings(config, "full_attention", config.get("rope_theta"))
    local = layer_rope_settings(config, "sliding_attention", config.get("rope_local_base_freq"))
    keys, tensors = describe_rope(sizes, ("default", "linear"), full)
    local_keys, _ = describe_rope(sizes, ("default",), local)
    keys["rope.freq_base_swa"] = local_keys["rope.freq_base"]
    if config.get("final_logit_softcapping") is not None:
        keys["final_logit_softcapping"] = config.real("final_logit_softcapping")
    return rms_epsilon(sizes) | keys | _window(sizes), tensors


GEMMA3 = Family(
    architecture="gemma3",
    model_type="gemma3_text",
    wrapper_type="gemma3",
    layer=_layer,
    after_layers=lambda sizes: zero_centred_norm("model.norm", "output_norm", sizes.width),
    describe=_describe,
    assumed=lambda sizes: {PATTERN_KEY: USUAL_PERIOD},
    llama_cpp_has_window=True,
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    fixed={
        "hidden_activation": TANH_GELUS,
        "attention_bias": (False,),
        "use_bidirectional_attention": (False,),
    },
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    ignored=r"^(model\.)?(vision_tower|multi_modal_projector)\.|\.rotary_emb(_local)?\.inv_freq$",
)
