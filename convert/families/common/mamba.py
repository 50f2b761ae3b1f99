"""Mamba-2: the recurrent layer of Granite 4 and Nemotron-H."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...checkpoint.config import LARGEST_FLOAT32, Config
from ...checkpoint.rearrange import reshaped
from ...checkpoint.tensor import Tensor, computed
from ...gguf.writer import Metadata
from .recurrent import convolution, decay_rates
from .sizes import Sizes
from .weight import Weight, module, parameter


@dataclass(frozen=True)
class Mamba:
    heads: int
    head: int
    groups: int  # of heads, which share B and C
    state: int
    taps: int
    has_convolution_bias: bool

    def check(self, config: Config, groups_field: str) -> None:
        if self.heads % self.groups:
            raise config.refusal(groups_field, f"Set it to a divisor of the number of Mamba heads, {self.heads}.")
        match config.get("time_step_limit"):
            case None:
                pass
            case [0, int() | float() as highest] if highest >= LARGEST_FLOAT32:  # some configs have 1e308 for infinity
                pass
            case _:
                raise config.refusal("time_step_limit", "GGUF cannot express that. Use a model with no such limit.")

    def _convolution_bias(self, channels: int) -> Weight:
        """llama.cpp crashes without one."""
        if self.has_convolution_bias:
            return parameter("conv1d.bias", "ssm_conv1d.bias", (channels,))

        def zeros(taps: Tensor) -> Tensor:
            return computed("the convolution's bias", taps.path, np.zeros(channels))

        return parameter("conv1d.weight", "ssm_conv1d.bias", (channels, 1, self.taps), zeros)

    def weights(self, sizes: Sizes) -> list[Weight]:
        inner = self.heads * self.head
        convolved = inner + 2 * self.groups * self.state
        as_column = partial(reshaped, shape=(self.heads, 1))
        return [
            *module("in_proj", "ssm_in", (inner + convolved + self.heads, sizes.width)),
            *convolution("conv1d", "ssm_conv1d", convolved, self.taps),
            self._convolution_bias(convolved),
            parameter("dt_bias", "ssm_dt.bias", (self.heads,)),
            parameter("A_log", "ssm_a", (self.heads,), lambda tensor: as_column(decay_rates(tensor))),
            parameter("D", "ssm_d", (self.heads,), as_column),
            *module("norm", "ssm_norm", (inner,), change=partial(reshaped, shape=(self.groups, inner // self.groups))),
            *module("out_proj", "ssm_out", (sizes.width, inner)),
        ]

    def keys(self) -> Metadata:
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state,
            "ssm.group_count": self.groups,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.heads * self.head,
        }
