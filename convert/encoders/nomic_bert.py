"""Nomic's BERT, with RoPE and SwiGLU. Its first checkpoints have GPT-2's names for their fields."""

from ..checkpoint.config import Config
from ..checkpoint.rearrange import join_rows
from ..checkpoint.tensor import Weights
from ..families.common.family import Description
from ..families.common.parts import SWIGLU, require_even_split
from ..families.common.rope import describe_rope, kind_field, rope_settings
from ..families.common.sizes import MAX_CONTEXT, Sizes
from ..families.common.weight import Weight, module
from .bert import BERT, classifier, typed_embeddings
from .common.family import EncoderFamily


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [
        *module("self_attn.qkv_proj", "attn_qkv", (sizes.of_heads(3 * sizes.heads), sizes.width)),
        *module("self_attn.o_proj", "attn_output", (sizes.width, sizes.width)),
        *module("post_attention_layernorm", "attn_output_norm", (sizes.width,), bias=True),
        *module("mlp.gate_proj", "ffn_gate", (sizes.hidden, sizes.width)),
        *module("mlp.up_proj", "ffn_up", (sizes.hidden, sizes.width)),
        *module("mlp.down_proj", "ffn_down", (sizes.width, sizes.hidden)),
        *module("post_mlp_layernorm", "layer_output_norm", (sizes.width,), bias=True),
    ]


def _with_qkv_joined(weights: Weights) -> Weights:
    """transformers has them apart, and may save them so."""
    joined = dict(weights)
    for name in weights:
        layer = name.removesuffix("q_proj.weight")
        parts = [weights.get(f"{layer}{part}_proj.weight") for part in "qkv"]
        if all(part and part.shape == weights[name].shape for part in parts):
            joined[f"{layer}qkv_proj.weight"] = join_rows([joined.pop(f"{layer}{part}_proj.weight") for part in "qkv"])
    return joined


def _has_plain_rope(config: Config) -> bool:
    """Dynamic scaling changes nothing within the trained length, so the context ends there."""
    settings = rope_settings(config)
    return config.get("rotary_scaling_factor") is None and settings.get(kind_field(settings)) != "dynamic"


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    config, settings = sizes.config, rope_settings(sizes.config)
    if not _has_plain_rope(config):
        settings = Config(config.path, {"rope_theta": settings.get("rope_theta")})
    keys, tensors = describe_rope(sizes, ("default", "linear"), settings)
    return keys | {
        "context_length": min(config.count("max_trained_positions", MAX_CONTEXT, sizes.context), sizes.context),
        "attention.layer_norm_epsilon": config.real("layer_norm_eps", highest=1),
        "attention.causal": False,
    }, tensors


NOMIC_BERT = EncoderFamily(
    architecture="nomic-bert",
    model_type="nomic_bert",
    embedding=BERT.embedding,
    before_layers=typed_embeddings,
    layer=_layer,
    after_layers=lambda sizes: [],
    classifier=classifier,
    llama_cpp_has_classifier=False,
    heads=BERT.heads,
    joined=_with_qkv_joined,
    describe=_describe,
    can_outgrow_context=_has_plain_rope,
    defaults={**BERT.defaults, "vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 1000},
    aliases={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "layer_norm_eps": "layer_norm_epsilon",
        "rope_theta": "rotary_emb_base",
    },
    fixed={
        **SWIGLU,
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), (False,)),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), (False,)),
        "moe_every_n_layers": (0,),
        "activation_function": ("swiglu",),
        "rotary_emb_fraction": (1,),
        "rotary_emb_scale_base": (),
    },
    unread=("num_key_value_heads",),
    renames={
        r"^(nomic_)?bert\.": "",
        r"^encoder\.layers\.": "layers.",
        r"^emb_ln\.": "embeddings.LayerNorm.",
        r"\.attn\.Wqkv\.": ".self_attn.qkv_proj.",
        r"\.attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.fc11\.": ".up_proj.",
        r"\.fc12\.": ".gate_proj.",
        r"\.fc2\.": ".down_proj.",
        r"\.norm1\.": ".post_attention_layernorm.",
        r"\.norm2\.": ".post_mlp_layernorm.",
    },
    ignored=rf"{BERT.ignored}|\.rotary_emb\.inv_freq$",
)
