"""The four-bit codes of bitsandbytes: NF4 and FP4."""

import json
from dataclasses import replace

import numpy as np

from ..config import Config
from ..source import expecting_layout, whole_numbers
from ..tensor import F32, Array, Tensor, groups_in, in_groups
from .module import Module


def _spread(tensor: Tensor, block: int, first: int, count: int) -> Array:
    """Some items of a vector in which each stored value stands `block` times."""
    start, end = first // block, (first + count - 1) // block + 1
    return tensor.read(start, end - start).ravel()[np.arange(first, first + count) // block - start]


def _block_maxima(module: Module, state: Config, blocks: int) -> Tensor:
    """With double quantization, the maxima are themselves 8-bit codes in blocks."""
    maxima = module.take("weight.absmax")
    module.require(maxima.shape == (blocks,))
    if not module.has("weight.nested_absmax"):
        return maxima
    outer, levels = module.take("weight.nested_absmax"), module.take("weight.nested_quant_map")
    block, offset = state.count("nested_blocksize", 1 << 20), np.float32(state.fields["nested_offset"])
    module.require(maxima.dtype == np.uint8 and levels.size == 256 and outer.shape == (groups_in(blocks, block),))

    def read(first: int, count: int) -> Array:
        codes = maxima.read(first, count).ravel()
        return np.asarray(levels.floats().ravel()[codes] * _spread(outer, block, first, count) + offset)

    return maxima.derive(read, F32)


def decode(module: Module, settings: Config) -> Tensor:
    """level[code] * the block's maximum, over the flattened matrix, with the high nibble first."""
    packed, levels = module.take("weight"), module.take("weight.quant_map")
    kind = "fp4" if module.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    stored_state = module.take(f"weight.quant_state.bitsandbytes__{kind}")
    with expecting_layout(stored_state.origin):
        state = Config(packed.path, json.loads(stored_state.read(0, stored_state.rows).tobytes()))
        rows, columns = whole_numbers(state.get("shape"))
        block = state.count("blocksize", 1 << 20)
        maxima = _block_maxima(module, state, groups_in(rows * columns, block))
    octets = replace(packed, dtype=np.dtype(np.uint8), shape=(packed.size * packed.dtype.itemsize,), strides=None)
    module.require(levels.size == 16 and octets.size == (rows * columns + 1) // 2)

    def read(first: int, count: int) -> Array:
        pairs = octets.read(first * columns // 2, (count * columns + 1) // 2)
        codes = np.hstack([pairs >> 4, pairs & 15]).ravel()[: count * columns]
        return np.asarray(levels.floats().ravel()[codes] * _spread(maxima, block, first * columns, count * columns))

    return packed.derive(in_groups(2, rows, read), F32, (rows, columns))
