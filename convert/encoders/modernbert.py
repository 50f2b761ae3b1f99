"""ModernBERT. Most layers have a window on both sides, with RoPE of their own."""

from ..checkpoint.config import Config, Size
from ..families.common.family import Description
from ..families.common.parts import require_even_split
from ..families.common.rope import describe_rope
from ..families.common.sizes import MAX_CONTEXT, MAX_LAYERS, Sizes
from ..families.common.weight import Weight, module
from ..families.common.windows import PATTERN_KEY, WINDOW_KEY, sliding_layers
from ..gguf.writer import Metadata
from .bert import ACTIVATIONS
from .common.family import EncoderFamily, activation_keys

USUAL_PERIOD = 3


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    both = Size(2 * sizes.hidden, f"2 x intermediate_size {sizes.hidden}")
    return [
        *(module("attn_norm", "attn_norm", (sizes.width,)) if index else []),
        *module("attn.Wqkv", "attn_qkv", (sizes.of_heads(3 * sizes.heads), sizes.width)),
        *module("attn.Wo", "attn_output", (sizes.width, sizes.width)),
        *module("mlp_norm", "ffn_norm", (sizes.width,)),
        *module("mlp.Wi", "ffn_up", (both, sizes.width)),
        *module("mlp.Wo", "ffn_down", (sizes.width, sizes.hidden)),
    ]


def _classifier(sizes: Sizes) -> list[Weight]:
    for name, usual in (("classifier_activation", "gelu"), ("classifier_bias", False)):
        if sizes.config.get(name, usual) != usual:
            raise sizes.config.refusal(name, f"GGUF cannot express that. Use a model where it is {usual}.")
    return [
        *module("model.head.dense", "cls", (sizes.width, sizes.width)),
        *module("model.head.norm", "cls.norm", (sizes.width,)),
        *module("model.classifier", "cls.output", (Size(1, "a reranker's 1 label"), sizes.width), bias=True),
    ]


def _classifier_pooling(config: Config) -> str:
    if (pooling := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise config.refusal("classifier_pooling", "Set it to cls or mean.")
    return str(pooling)


def _all_but_first_of_every(period: int, layers: int) -> list[bool]:
    return [index % period != 0 for index in range(layers)]


def _window(sizes: Sizes) -> Metadata:
    stated_period = sizes.config.count("global_attn_every_n_layers", MAX_LAYERS, USUAL_PERIOD)
    layers = sliding_layers(sizes, _all_but_first_of_every(stated_period, sizes.layers))
    for period in (stated_period, *range(1, sizes.layers + 1)):
        if layers == _all_but_first_of_every(period, sizes.layers):
            return {WINDOW_KEY: sizes.config.count("local_attention", 2 * MAX_CONTEXT), PATTERN_KEY: period}
    raise sizes.config.refusal(
        "layer_types", "GGUF cannot express that. Use a model where every n-th layer is full, from the first."
    )


def _rope(sizes: Sizes, kind: str, base_field: str) -> Metadata:
    config = sizes.config
    fields = {"rope_theta": config.get(base_field)} | config.section("rope_parameters").section(kind).fields
    return describe_rope(sizes, ("default",), Config(config.path, fields | config.section("rope_scaling").fields))[0]


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    return {
        "attention.layer_norm_epsilon": sizes.config.real("norm_eps", highest=1),
        "attention.causal": False,
        **_rope(sizes, "full_attention", "global_rope_theta"),
        "rope.freq_base_swa": _rope(sizes, "sliding_attention", "local_rope_theta")["rope.freq_base"],
        **_window(sizes),
        **activation_keys(sizes.config, "hidden_activation"),
    }, {}


def _prepared(config: Config) -> Config:
    """A null for the windows' base means the other one."""
    local_base = config.get("local_rope_theta", config.get("global_rope_theta"))
    return Config(config.path, config.fields | {"local_rope_theta": local_base})


MODERNBERT = EncoderFamily(
    architecture="modern-bert",
    model_type="modernbert",
    embedding="model.embeddings.tok_embeddings",
    before_layers=lambda sizes: module("model.embeddings.norm", "token_embd_norm", (sizes.width,)),
    layer=_layer,
    after_layers=lambda sizes: module("model.final_norm", "output_norm", (sizes.width,)),
    classifier=_classifier,
    classifier_pooling=_classifier_pooling,
    llama_cpp_classifier_pooling="mean",
    heads=("model.head", "model.decoder", "model.classifier"),
    prepared=_prepared,
    describe=_describe,
    can_outgrow_context=lambda config: True,
    assumed=lambda sizes: {PATTERN_KEY: USUAL_PERIOD},
    llama_cpp_has_window=True,
    defaults={
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_rope_theta": 160000,
        "local_rope_theta": 10000,
    },
    fixed={"hidden_activation": ACTIVATIONS, **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), (False,))},
    unread=("head_dim", "num_key_value_heads"),
)
