"""What the recurrent layers share."""

from functools import partial

import numpy as np

from ...checkpoint.rearrange import reshaped
from ...checkpoint.tensor import F32, Array, Tensor
from .weight import Weight, module

MAX_TAPS = 16  # the engine's GS_MAX_TAPS


def decay_rates(logarithms: Tensor) -> Tensor:
    def read(first: int, count: int) -> Array:
        with np.errstate(over="ignore"):  # the writer names a tensor that is not finite
            return np.asarray(-np.exp(logarithms.floats(first, count)))

    return logarithms.derive(read, F32)


def convolution(source: str, target: str, channels: int, taps: int) -> list[Weight]:
    """torch has a dimension for the one input of each channel, and GGUF does not."""
    return module(source, target, (channels, 1, taps), change=partial(reshaped, shape=(channels, taps)))
