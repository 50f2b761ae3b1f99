"""The gated delta net: Qwen3.5's and Qwen3-Next's recurrent layer."""

from dataclasses import dataclass
from typing import Self

from ...checkpoint.config import Config, Size
from ...checkpoint.rearrange import Order, join_rows, row_range, take_columns, take_rows
from ...checkpoint.tensor import Tensor
from ...gguf.writer import Metadata
from .recurrent import MAX_TAPS, convolution, decay_rates
from .sizes import MAX_HEAD_SIZE, MAX_HEADS, Sizes
from .weight import Weight, module, parameter, within


@dataclass(frozen=True)
class _Heads:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @classmethod
    def of(cls, config: Config) -> Self:
        value_heads = config.size("linear_num_value_heads", MAX_HEADS)
        key_heads = config.size("linear_num_key_heads", MAX_HEADS)
        if value_heads % key_heads:
            raise config.refusal(
                "linear_num_key_heads", f"Set it to a divisor of linear_num_value_heads, {value_heads}."
            )
        key_size = config.size("linear_key_head_dim", MAX_HEAD_SIZE)
        value_size = config.size("linear_value_head_dim", MAX_HEAD_SIZE)
        return cls(key_heads, value_heads, key_size, value_size, config.size("linear_conv_kernel_dim", MAX_TAPS))

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> Size:
        origin = f"linear_num_value_heads {self.value_heads} x linear_value_head_dim {self.value_size}"
        return Size(self.value_heads * self.value_size, origin)

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    def tiled(self, length: int) -> Order:
        """Of something with a part for each value head. transformers keeps the heads of a key head together, as in
        0 0 1 1, and GGUF's Qwen3.5 repeats the key heads, as in 0 1 0 1."""
        return Order.grid(self.key_heads, self.group, length // self.value_heads).swapped(0, 1)


def _in_tiled_order(sizes: Sizes, heads: _Heads) -> list[Weight]:
    def tiled(tensor: Tensor) -> Tensor:
        return take_rows(tensor, heads.tiled(tensor.rows))

    def with_tiled_values(tensor: Tensor) -> Tensor:
        values = row_range(tensor, 2 * heads.key_width, heads.value_width)
        return join_rows([row_range(tensor, 0, 2 * heads.key_width), tiled(values)])

    def with_tiled_columns(tensor: Tensor) -> Tensor:
        return take_columns(tensor, heads.tiled(tensor.row_size))

    return [
        *module("in_proj_qkv", "attn_qkv", (heads.qkv_width, sizes.width), change=with_tiled_values),
        *module("in_proj_z", "attn_gate", (heads.value_width, sizes.width), change=tiled),
        *module("in_proj_b", "ssm_beta", (heads.value_heads, sizes.width), change=tiled),
        *module("in_proj_a", "ssm_alpha", (heads.value_heads, sizes.width), change=tiled),
        *module("conv1d", "ssm_conv1d", (heads.qkv_width, 1, heads.taps), change=with_tiled_values),
        parameter("A_log", "ssm_a", (heads.value_heads,), lambda tensor: decay_rates(tiled(tensor))),
        parameter("dt_bias", "ssm_dt.bias", (heads.value_heads,), tiled),
        *module("norm", "ssm_norm", (heads.value_size,)),
        *module("out_proj", "ssm_out", (sizes.width, heads.value_width), change=with_tiled_columns),
    ]


def _in_grouped_order(sizes: Sizes, heads: _Heads) -> list[Weight]:
    """in_proj_qkvz has, for each key head in turn, its Q, its K, its values and their gates."""
    key, values = heads.key_size, heads.group * heads.value_size
    by_key_head = Order.grid(heads.key_heads, 2 * key + 2 * values)

    def qkv(tensor: Tensor) -> Tensor:
        parts = ((0, key), (key, key), (2 * key, values))
        return join_rows([take_rows(tensor, by_key_head.part(1, first, count)) for first, count in parts])

    def gates(tensor: Tensor) -> Tensor:
        return take_rows(tensor, by_key_head.part(1, 2 * key + values, values))

    return [
        *module("in_proj_qkvz", "attn_qkv", (len(by_key_head), sizes.width), change=qkv),
        *module("in_proj_qkvz", "attn_gate", (len(by_key_head), sizes.width), change=gates),
        *module("in_proj_ba", "ssm_ba", (2 * heads.value_heads, sizes.width)),
        *convolution("conv1d", "ssm_conv1d", heads.qkv_width, heads.taps),
        parameter("A_log", "ssm_a", (heads.value_heads,), decay_rates),
        parameter("dt_bias", "ssm_dt.bias", (heads.value_heads,)),
        *module("norm", "ssm_norm", (heads.value_size,)),
        *module("out_proj", "ssm_out", (sizes.width, heads.value_width)),
    ]


def delta_net(sizes: Sizes, tiled: bool) -> list[Weight]:
    """`tiled` is Qwen3.5's layout, and the other is Qwen3-Next's."""
    weights = _in_tiled_order if tiled else _in_grouped_order
    return within("linear_attn.", "", weights(sizes, _Heads.of(sizes.config)))


def describe_delta_net(sizes: Sizes) -> Metadata:
    heads = _Heads.of(sizes.config)
    if heads.key_size != heads.value_size:
        sizes.warn(
            "linear_value_head_dim differs from linear_key_head_dim, so llama.cpp cannot load the file. ggsmith can."
        )
    return {
        "ssm.conv_kernel": heads.taps,
        "ssm.state_size": heads.key_size,
        "ssm.group_count": heads.key_heads,
        "ssm.time_step_rank": heads.value_heads,
        "ssm.inner_size": heads.value_width,
    }
