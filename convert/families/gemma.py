"""Gemma 3's text model."""

from dataclasses import replace

from ..checkpoint.config import Config
from ..checkpoint.tensor import F32, Tensor, Weights
from ..gguf.writer import Metadata
from .family import Family, Weight
from .parts import HEAD_NORMS, TANH_GELUS, attention, feed_forward, rms_epsilon
from .rope import describe_rope
from .sizes import MAX_LAYERS, Sizes
from .windows import sliding_layers, window_size

USUAL_PERIOD, LAYERS_OF_27B = 6, 62


def _plus_one(tensor: Tensor, sizes: Sizes) -> Tensor:
    """Gemma's norms multiply by 1 + their weight."""
    return tensor.derive(lambda *rows: tensor.floats(*rows) + 1, F32)


def _with_attention_scale(tensor: Tensor, sizes: Sizes) -> Tensor:
    """llama.cpp guesses query_pre_attn_scalar from the sizes. The norm of Q makes up for any difference."""
    guess = sizes.width // sizes.heads if sizes.layers == LAYERS_OF_27B else sizes.head
    factor = (guess / sizes.config.real("query_pre_attn_scalar")) ** 0.5
    return tensor.derive(lambda *rows: (tensor.floats(*rows) + 1) * factor, F32)


def _window(sizes: Sizes) -> Metadata:
    def every(period: int) -> list[bool]:
        return [(i + 1) % period > 0 for i in range(sizes.layers)]

    layers = sliding_layers(sizes, every(sizes.config.count("sliding_window_pattern", MAX_LAYERS + 1, USUAL_PERIOD)))
    period = USUAL_PERIOD if layers == every(USUAL_PERIOD) else [*layers, False].index(False) + 1
    if layers != every(period):
        raise sizes.config.refusal(
            "layer_types", "GGUF cannot express that. Use a model where every n-th layer is full."
        )
    keys: Metadata = {"attention.sliding_window": window_size(sizes)}
    return keys if period == USUAL_PERIOD else keys | {"attention.sliding_window_pattern": period}


def _describe(sizes: Sizes) -> tuple[Metadata, Weights]:
    config, by_layer = sizes.config, sizes.config.section("rope_parameters")
    full = {"rope_theta": config.get("rope_theta")} | by_layer.section("full_attention").fields
    local = {"rope_theta": config.get("rope_local_base_freq")} | by_layer.section("sliding_attention").fields
    keys, tensors = describe_rope(
        sizes, ("default", "linear"), Config(config.path, full | config.section("rope_scaling").fields)
    )
    keys["rope.freq_base_swa"] = describe_rope(sizes, ("default",), Config(config.path, local))[0]["rope.freq_base"]
    if config.get("final_logit_softcapping") is not None:
        keys["final_logit_softcapping"] = config.real("final_logit_softcapping")
    config.real("query_pre_attn_scalar")
    return rms_epsilon(sizes) | keys | _window(sizes), tensors


def _norm(source: str, target: str) -> Weight:
    return Weight(source, target, ("width",), change=_plus_one)


GEMMA3 = Family(
    architecture="gemma3",
    model_type="gemma3_text",
    wrapper_type="gemma3",
    layer=(
        _norm("input_layernorm", "attn_norm"),
        *attention(),
        replace(HEAD_NORMS[0], change=_with_attention_scale),
        replace(HEAD_NORMS[1], change=_plus_one),
        _norm("post_attention_layernorm", "post_attention_norm"),
        _norm("pre_feedforward_layernorm", "ffn_norm"),
        *feed_forward(),
        _norm("post_feedforward_layernorm", "post_ffw_norm"),
    ),
    final_norm=_norm("model.norm", "output_norm"),
    describe=_describe,
    defaults={"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    | {"max_position_embeddings": 131072, "sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    | {"rms_norm_eps": 1e-6, "tie_word_embeddings": True},
    fixed={"hidden_activation": TANH_GELUS, "attn_logit_softcapping": ()}
    | {"attention_bias": (False,), "use_bidirectional_attention": (False,)},
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    ignored=r"^(model\.)?(vision_tower|multi_modal_projector)\.|\.rotary_emb(_local)?\.inv_freq$",
)
