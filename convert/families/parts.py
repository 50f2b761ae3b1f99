"""The parts of a layer that most families share."""

from dataclasses import replace

from ..checkpoint.tensor import Array, Tensor, in_groups
from ..gguf.writer import Metadata
from .family import Weight
from .sizes import Sizes

SWIGLU = {"hidden_act": ("silu", "swish")}
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")

NORMS = (Weight("input_layernorm", "attn_norm", ("width",)), Weight("post_attention_layernorm", "ffn_norm", ("width",)))
HEAD_NORMS = (
    Weight("self_attn.q_norm", "attn_q_norm", ("head",)),
    Weight("self_attn.k_norm", "attn_k_norm", ("head",)),
)


def _with_adjacent_pairs(tensor: Tensor, sizes: Sizes) -> Tensor:
    """transformers pairs row i of a head with row i + head / 2. GGUF's `llama` wants the two side by side."""

    def read(first: int, count: int) -> Array:
        return tensor.read(first, count).reshape(-1, 2, sizes.head // 2, tensor.row_size).swapaxes(1, 2)

    return tensor.derive(in_groups(sizes.head, tensor.rows, read))


def attention(
    qkv_bias: bool | str = False, output_bias: bool | str = False, adjacent_pairs: bool = False
) -> tuple[Weight, ...]:
    q, k, v = (
        Weight(f"self_attn.{x}_proj", f"attn_{x}", ("q" if x == "q" else "kv", "width"), qkv_bias) for x in "qkv"
    )
    if adjacent_pairs:
        q, k = (replace(weight, change=_with_adjacent_pairs) for weight in (q, k))
    return q, k, v, Weight("self_attn.o_proj", "attn_output", ("width", "q"), output_bias)


def feed_forward(bias: bool | str = False) -> tuple[Weight, ...]:
    return (
        Weight("mlp.gate_proj", "ffn_gate", ("hidden", "width"), bias),
        Weight("mlp.up_proj", "ffn_up", ("hidden", "width"), bias),
        Weight("mlp.down_proj", "ffn_down", ("width", "hidden"), bias),
    )


EXPERTS = (
    Weight("mlp.gate", "ffn_gate_inp", ("experts", "width")),
    *(
        replace(w, source=w.source.replace("mlp.", "mlp.experts.{}."), target=f"{w.target}_exps")
        for w in feed_forward()
    ),
)


def rms_epsilon(sizes: Sizes) -> Metadata:
    return {"attention.layer_norm_rms_epsilon": sizes.config.real("rms_norm_eps", highest=1)}


def require_even_split(sizes: Sizes) -> None:
    """For architectures in which llama.cpp takes the heads to fill the width."""
    if sizes.head * sizes.heads != sizes.width:
        raise sizes.config.refusal(
            "head_dim", f"GGUF cannot express that in this family. Use a model whose heads add up to {sizes.width}."
        )
