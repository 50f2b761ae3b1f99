"""The parts of a layer that most families share."""

from ...checkpoint.rearrange import Order, take_rows
from ...checkpoint.tensor import F32, Tensor
from ...gguf.writer import Metadata
from .sizes import Sizes
from .weight import Change, Weight, module, stack_of, unchanged

SWIGLU = {"hidden_act": ("silu", "swish")}
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")


def zero_centred_norm(source: str, target: str, width: int, factor: float = 1) -> list[Weight]:
    """A norm that multiplies by 1 + its weight. GGUF holds the sum."""

    def plus_one(tensor: Tensor) -> Tensor:
        return tensor.derive(lambda first, count: (tensor.floats(first, count) + 1) * factor, F32)

    return module(source, target, (width,), change=plus_one)


def norms(sizes: Sizes) -> list[Weight]:
    """Before attention, and before the feed-forward part."""
    return [
        *module("input_layernorm", "attn_norm", (sizes.width,)),
        *module("post_attention_layernorm", "ffn_norm", (sizes.width,)),
    ]


def head_norms(sizes: Sizes) -> list[Weight]:
    return [
        *module("self_attn.q_norm", "attn_q_norm", (sizes.head,)),
        *module("self_attn.k_norm", "attn_k_norm", (sizes.head,)),
    ]


def wide_norms(sizes: Sizes) -> list[Weight]:
    """Of Q and of K, over all their heads together."""
    return [
        *module("self_attn.q_norm", "attn_q_norm", (sizes.of_heads(sizes.heads),)),
        *module("self_attn.k_norm", "attn_k_norm", (sizes.of_heads(sizes.kv_heads),)),
    ]


def in_adjacent_pairs(head: int) -> Change:
    """transformers' RoPE pairs row i of a head with row i + head / 2. This puts the two side by side."""
    return lambda tensor: take_rows(tensor, Order.grid(tensor.rows // head, 2, head // 2).swapped(1, 2))


def attention(sizes: Sizes, qkv_bias: bool = False, output_bias: bool = False, permute: bool = False) -> list[Weight]:
    q_width, kv_width = sizes.of_heads(sizes.heads), sizes.of_heads(sizes.kv_heads)
    change = in_adjacent_pairs(sizes.head) if permute else unchanged
    return [
        *module("self_attn.q_proj", "attn_q", (q_width, sizes.width), qkv_bias, change),
        *module("self_attn.k_proj", "attn_k", (kv_width, sizes.width), qkv_bias, change),
        *module("self_attn.v_proj", "attn_v", (kv_width, sizes.width), qkv_bias),
        *module("self_attn.o_proj", "attn_output", (sizes.width, q_width), output_bias),
    ]


def feed_forward(sizes: Sizes, bias: bool = False) -> list[Weight]:
    return [
        *module("mlp.gate_proj", "ffn_gate", (sizes.hidden, sizes.width), bias),
        *module("mlp.up_proj", "ffn_up", (sizes.hidden, sizes.width), bias),
        *module("mlp.down_proj", "ffn_down", (sizes.width, sizes.hidden), bias),
    ]


def expert_stack(sizes: Sizes, part: str, owner: str = "mlp") -> Weight:
    """`part` is gate, up or down."""
    sources = (f"{owner}.experts.{expert}.{part}_proj.weight" for expert in range(sizes.experts))
    shape = (sizes.width, sizes.hidden) if part == "down" else (sizes.hidden, sizes.width)
    return stack_of(sources, f"ffn_{part}_exps.weight", shape)


def experts(sizes: Sizes) -> list[Weight]:
    """The router, and the experts' matrices in three stacks."""
    router = module("mlp.gate", "ffn_gate_inp", (sizes.experts, sizes.width))
    return [*router, *(expert_stack(sizes, part) for part in ("gate", "up", "down"))]


def rms_epsilon(sizes: Sizes) -> Metadata:
    return {"attention.layer_norm_rms_epsilon": sizes.config.real("rms_norm_eps", highest=1)}


def require_even_split(sizes: Sizes) -> None:
    """For architectures in which llama.cpp takes the heads to fill the width."""
    if sizes.head * sizes.heads != sizes.width:
        raise sizes.config.refusal(
            "head_dim", f"GGUF cannot express that in this family. Use a model whose heads add up to {sizes.width}."
        )
