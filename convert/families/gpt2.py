from ..checkpoint.tensor import Weights
from ..gguf.writer import Metadata
from .family import Family, Weight
from .parts import TANH_GELUS, require_even_split
from .sizes import Sizes


def _describe(sizes: Sizes) -> tuple[Metadata, Weights]:
    require_even_split(sizes)
    return {"attention.layer_norm_epsilon": sizes.config.real("layer_norm_epsilon", highest=1)}, {}


GPT2 = Family(
    architecture="gpt2",
    model_type="gpt2",
    before=(
        Weight("transformer.wte", "token_embd", ("vocab", "width")),
        Weight("transformer.wpe", "position_embd", ("context", "width")),
    ),
    layer_prefix="transformer.h.{}.",
    layer=(
        Weight("ln_1", "attn_norm", ("width",), bias=True),
        Weight("attn.c_attn", "attn_qkv", ("qkv", "width"), bias=True),
        Weight("attn.c_proj", "attn_output", ("width", "q"), bias=True),
        Weight("ln_2", "ffn_norm", ("width",), bias=True),
        Weight("mlp.c_fc", "ffn_up", ("hidden", "width"), bias=True),
        Weight("mlp.c_proj", "ffn_down", ("width", "hidden"), bias=True),
    ),
    final_norm=Weight("transformer.ln_f", "output_norm", ("width",), bias=True),
    describe=_describe,
    defaults={"vocab_size": 50257, "max_position_embeddings": 1024, "hidden_size": 768, "num_hidden_layers": 12}
    | {"num_attention_heads": 12, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    fixed={"activation_function": TANH_GELUS, "add_cross_attention": (False,)}
    | {"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
    aliases={"hidden_size": "n_embd", "intermediate_size": "n_inner", "max_position_embeddings": "n_positions"}
    | {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    renames={r"^(?=(h|wte|wpe|ln_f)\.)": "transformer."},
    ignored=r"\.attn\.(masked_)?bias$",
    transposed=r"\.c_(attn|proj|fc)\.weight$",
)
