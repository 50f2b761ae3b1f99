"""Values with a scale for the matrix, for each row, or for each block: FP8, and all of compressed-tensors' formats.

The tensors say which layout a layer has, so a checkpoint may mix them. Its config only narrows the choice of bits and
of blocks.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...._errors import Error
from ..config import Config
from ..dtypes import FP8, IN_SAFETENSORS
from ..mxfp4 import LEVELS_OF_BYTES
from ..rearrange import split_rows, stacked
from ..source import expecting_layout, whole_numbers
from ..tensor import F32, Array, Stored, Tensor, groups_in, in_groups
from .bit_streams import unpack, unpack_down, words_for
from .module import Module


def _schemes(settings: Config) -> list[Config]:
    """How the weights are quantized, in each of compressed-tensors' groups of layers."""
    groups = settings.section("config_groups")
    return [groups.section(name).section("weights") for name in groups.fields]


def _stated(settings: Config, name: str) -> list[Any]:
    return [scheme.get(name) for scheme in _schemes(settings) if scheme.get(name)]


def _take_scales(module: Module) -> Tensor:
    """Despite its name, `_inv` multiplies too. Bytes are powers of two, as in MXFP4 and MXFP8."""
    scales = module.take("weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale")
    if scales.dtype == np.uint8:
        scales = replace(scales, dtype=IN_SAFETENSORS["F8_E8M0"])
    module.require(len(scales.shape) <= 2 and scales.size and scales.dtype.kind not in "iub")
    divides = module.has("weight_global_scale")  # NVFP4's scale of scales, whose inverse ModelOpt stores
    if not divides and not module.has("weight_scale_2"):
        return scales
    overall = module.take("weight_global_scale" if divides else "weight_scale_2")
    module.require(overall.size == 1)
    apply = np.divide if divides else np.multiply
    return scales.derive(lambda first, count: apply(scales.floats(first, count), overall.floats()), F32)


def _take_zero_points(module: Module, settings: Config, scales: Tensor, bits: int | None) -> Tensor | None:
    """llm-compressor may save them though the scheme is symmetric. Beside packed values they may be packed too."""
    symmetries = {scheme.flag("symmetric", True) for scheme in _schemes(settings)}
    if not module.has("weight_zero_point") and symmetries != {False}:
        return None
    zeros = module.take("weight_zero_point")
    if bits and zeros.dtype == np.int32:
        module.require(zeros.shape == (words_for(scales.rows, bits), scales.row_size))

        def read(first: int, count: int) -> Array:
            return _signed(unpack_down(zeros, bits, first, count), bits)

        return zeros.derive(in_groups(32, scales.rows, read), F32, scales.shape)
    module.require((zeros.rows, zeros.row_size) == (scales.rows, scales.row_size) or not zeros.floats().any())
    return zeros if zeros.size == scales.size else None


def _block(module: Module, settings: Config, values: Tensor, scales: Tensor) -> tuple[int, ...]:
    """The rows and columns that share a scale. The last block of each side may be short."""
    grid = (scales.rows, scales.row_size)
    evenly = [groups_in(length, count) for length, count in zip(values.shape, grid, strict=True)]

    def gives_the_grid(block: tuple[int, ...]) -> bool:
        sides = zip(values.shape, block, strict=True)
        return all(block) and tuple(groups_in(length, side) for length, side in sides) == grid

    stated = [settings.get("weight_block_size"), *_stated(settings, "block_structure")]
    if values.row_size % scales.row_size:
        stated += [[1, size] for size in _stated(settings, "group_size") if size != -1]
    with expecting_layout(settings.path):
        fitting = [block for block in map(whole_numbers, filter(None, [*stated, evenly])) if gives_the_grid(block)]
    module.require(fitting)
    return fitting[0]


def _take_order(module: Module, columns: int, groups: int) -> Callable[[], Array] | None:
    """An order that was never calibrated is saved as -1."""
    if not module.has("weight_g_idx"):
        return None
    if (module.peek("weight_g_idx").floats() == -1).all():
        module.take("weight_g_idx")
        return None
    return module.take_groups("weight_g_idx", columns, groups)


def _scaled(module: Module, settings: Config, values: Tensor, bits: int | None = None) -> Tensor:
    """(value - zero point) * scale. `bits` is for values that were packed."""
    module.require(len(values.shape) == 2 and values.size)
    scales = _take_scales(module)
    zeros = _take_zero_points(module, settings, scales, bits)
    height, width = _block(module, settings, values, scales)
    order = _take_order(module, values.row_size, scales.row_size)

    def spread(grid: Tensor, first: int, count: int) -> Array:
        blocks = np.arange(first, first + count) // height
        by_row = grid.floats(int(blocks[0]), int(blocks[-1] - blocks[0]) + 1)[blocks - blocks[0]]
        return np.asarray(by_row[:, order()] if order else by_row.repeat(width, 1)[:, : values.row_size])

    def read(first: int, count: int) -> Array:
        centred = values.floats(first, count) - spread(zeros, first, count) if zeros else values.floats(first, count)
        return np.asarray(centred * spread(scales, first, count))

    return values.derive(read, F32)


def _signed(codes: Array, bits: int) -> Array:
    return np.asarray(codes.astype(F32) - (1 << bits - 1))


def _packed_integers(module: Module, settings: Config, words: Stored) -> Tensor:
    shape = module.take("weight_shape")
    module.require(shape.shape == (2,) and shape.dtype.kind == "i")
    rows, columns = map(int, shape.read(0, 2).ravel())
    stated = _stated(settings, "num_bits")
    fitting = [bits for bits in range(1, 9) if bits in stated and words.shape == (rows, words_for(columns, bits))]
    module.require(len(fitting) == 1)
    bits = fitting[0]

    def read(first: int, count: int) -> Array:
        return _signed(unpack(words.read(first, count), bits)[:, :columns], bits)

    return _scaled(module, settings, words.derive(read, F32, (rows, columns)), bits)


def _four_bit_floats(pairs: Stored) -> Tensor:
    def read(first: int, count: int) -> Array:
        return LEVELS_OF_BYTES.take(pairs.read(first, count), axis=0)

    return pairs.derive(read, F32, (pairs.rows, 2 * pairs.row_size))


def decode(module: Module, settings: Config) -> Tensor:
    stored = module.take("weight_packed" if module.has("weight_packed") else "weight")
    if len(stored.shape) > 2:
        raise Error(f"{stored.origin} holds several experts. Use a checkpoint with a quantized layer for each expert.")
    if stored.dtype == np.int32:
        return _packed_integers(module, settings, stored)
    if stored.dtype != np.uint8:
        module.require(stored.dtype in (*FP8, np.int8))
        return _scaled(module, settings, stored)
    values, scales = _four_bit_floats(stored), module.peek("weight_scale")
    is_mxfp4 = scales.dtype in (np.uint8, IN_SAFETENSORS["F8_E8M0"])
    module.require((scales.rows, scales.row_size * (32 if is_mxfp4 else 16)) == values.shape)
    if not is_mxfp4:  # without its second scale, NVFP4 would only be too large
        module.peek("weight_global_scale" if stored.name.endswith("_packed") else "weight_scale_2")
    return _scaled(module, settings, values)


def decode_stack(values: Tensor, scales: Tensor, settings: Config) -> Tensor:
    """FP8 experts in one tensor, as Qwen3-VL's are. Each has the scales of a linear layer."""
    Module({}, values).require(values.size and scales.size and scales.shape[:1] == values.shape[:1])
    owner, experts = values.name.rpartition(".")[0], values.shape[0]
    modules = (
        Module({f"{owner}.weight": matrix, f"{owner}.weight_scale": own_scales}, values)
        for matrix, own_scales in zip(split_rows(values, experts), split_rows(scales, experts), strict=True)
    )
    return stacked([decode(module, settings) for module in modules])
