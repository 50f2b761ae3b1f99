"""The library's functions on plain arrays: sampling and quantizing."""

import ctypes
from array import array
from typing import TYPE_CHECKING, Any, TypeAlias

from .header import HEADER
from .library import checked, library

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Generating a text uses the standard library's array, because NumPy is slow to import.
Floats: TypeAlias = "array[float] | NDArray[np.float32]"


def new_floats(count: int) -> "array[float]":
    return array("f", [0]) * count


def float_pointer(floats: Floats, count: int) -> "ctypes.Array[ctypes.c_float]":
    """For the library to write to. It is a ValueError if there is no room for `count` values."""
    buffer: Any = floats  # NumPy's types call an array a buffer only from Python 3.12 on
    return (ctypes.c_float * count).from_buffer(buffer)


class SamplingOptions:
    """The arguments are fields of gs_sampling."""

    def __init__(self, **fields: float) -> None:
        self.struct = HEADER.options("gs_sampling", **fields)


def sample(options: SamplingOptions, logits: Floats, history: "array[int]") -> int:
    """Picks the token that follows the history, whose items have 32 bits."""
    history_address, history_length = history.buffer_info()
    row = float_pointer(logits, len(logits))
    token: int = checked(library().gs_sample(options.struct, row, len(row), history_address, history_length))
    return token


def quantize(
    source_type: int, values: "NDArray[Any]", type_: int, blocks: "NDArray[Any]", importance: "NDArray[Any] | None"
) -> None:
    """Fills `blocks`. All three arrays are contiguous, and `importance` has a float for each column."""
    weighting = (None, 0) if importance is None else (importance.ctypes, len(importance))
    checked(library().gs_quantize_weighted(source_type, values.ctypes, values.size, type_, blocks.ctypes, *weighting))


def quantize_with_feedback(
    type_: int,
    values: "NDArray[Any]",
    blocks: "NDArray[Any]",
    importance: "NDArray[Any]",
    shares: "NDArray[Any]",
    order: "NDArray[Any]",
) -> None:
    """Fills `blocks` and rounds `values`. All the arrays are contiguous."""
    weighting = importance.ctypes, shares.ctypes, order.tobytes()
    checked(library().gs_quantize_with_feedback(type_, values.ctypes, values.size, blocks.ctypes, *weighting))
