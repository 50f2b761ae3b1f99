"""GPT-2: learned positions, LayerNorm, and a bias on everything."""

from .common.family import Description, Family
from .common.parts import TANH_GELUS, require_even_split
from .common.sizes import Sizes
from .common.weight import Weight, module


def _positions(sizes: Sizes) -> list[Weight]:
    return module("transformer.wpe", "position_embd", (sizes.context, sizes.width))


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    qkv_width = sizes.of_heads(sizes.heads + 2 * sizes.kv_heads)
    return [
        *module("ln_1", "attn_norm", (sizes.width,), bias=True),
        *module("attn.c_attn", "attn_qkv", (qkv_width, sizes.width), bias=True),
        *module("attn.c_proj", "attn_output", (sizes.width, sizes.of_heads(sizes.heads)), bias=True),
        *module("ln_2", "ffn_norm", (sizes.width,), bias=True),
        *module("mlp.c_fc", "ffn_up", (sizes.hidden, sizes.width), bias=True),
        *module("mlp.c_proj", "ffn_down", (sizes.width, sizes.hidden), bias=True),
    ]


def _final_norm(sizes: Sizes) -> list[Weight]:
    return module("transformer.ln_f", "output_norm", (sizes.width,), bias=True)


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    return {"attention.layer_norm_epsilon": sizes.config.real("layer_norm_epsilon", highest=1)}, {}


GPT2 = Family(
    architecture="gpt2",
    model_type="gpt2",
    embedding="transformer.wte",
    before_layers=_positions,
    layer_prefix="transformer.h",
    layer=_layer,
    after_layers=_final_norm,
    describe=_describe,
    defaults={
        "vocab_size": 50257,
        "max_position_embeddings": 1024,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    fixed={
        "activation_function": TANH_GELUS,
        "add_cross_attention": (False,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    unread=("head_dim", "intermediate_size", "num_key_value_heads"),
    aliases={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    renames={r"^(?=(h|wte|wpe|ln_f)\.)": "transformer."},
    ignored=r"\.attn\.(masked_)?bias$",
    transposed=r"\.c_(attn|proj|fc)\.weight$",
)
