"""The integers of GPTQ and AWQ."""

from collections.abc import Callable

import numpy as np

from ..config import Config
from ..tensor import F32, Array, Tensor, groups_in, in_groups
from .bit_streams import unpack, unpack_down
from .module import Module

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring rows, in their 32-bit word


def _grouping(module: Module, settings: Config, columns: int, groups: int) -> Callable[[], Array]:
    """Gives a reader of each column's group."""
    if module.has("g_idx"):
        return module.take_groups("g_idx", columns, groups)
    size = settings.get("group_size", 128)
    if type(size) is not int or size <= 0 or groups_in(columns, size) != groups:
        size = columns // groups
    module.require(size and groups_in(columns, size) == groups)
    return lambda: np.arange(columns) // size


def decode(module: Module, settings: Config) -> Tensor:
    """(value - zero) * scale, with a zero and a scale for each row in each group of columns.

    All three are stored transposed. GPTQ packs values along a row and AWQ across rows, as both pack the zeros."""
    packed, zeros, scales = map(module.take, ("qweight", "qzeros", "scales"))
    module.require(all(len(each.shape) == 2 and each.size for each in (packed, zeros, scales)))
    is_awq = settings.get("quant_method").lower() == "awq"
    groups, rows = scales.shape
    bits = zeros.row_size * 32 // rows  # it may differ from layer to layer
    module.require(bits in ((4,) if is_awq else (2, 3, 4, 8)) and zeros.size * 32 == groups * rows * bits)
    columns = packed.rows if is_awq else packed.rows * 32 // bits
    module.require(packed.size * 32 == rows * columns * bits and packed.dtype == zeros.dtype == np.int32)
    module.require(zeros.rows == groups and packed.row_size == (zeros.row_size if is_awq else rows))
    grouping = _grouping(module, settings, columns, groups)
    zero_offset = 1 if not is_awq and settings.get("checkpoint_format", settings.get("format")) != "gptq_v2" else 0

    def read(first: int, count: int) -> Array:
        zero = (unpack_down(zeros.transposed(), bits, first, count) + np.uint8(zero_offset)) & ((1 << bits) - 1)
        if is_awq:
            order = np.arange(count).reshape(-1, 8)[:, _AWQ_PLACES].ravel()
            values, zero = unpack_down(packed.transposed(), bits, first, count)[order], zero[order]
        else:
            values = unpack(packed.transposed().read(first, count), bits)
        group = grouping()
        return np.asarray((values.astype(F32) - zero[:, group]) * scales.transposed().floats(first, count)[:, group])

    return packed.derive(in_groups(32, rows, read), F32, (rows, columns))
