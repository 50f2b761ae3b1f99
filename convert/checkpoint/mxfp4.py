"""Weights in MXFP4, as gpt-oss's experts are published. GGUF has the same numbers, so they convert without loss.

A block is 32 floats of four bits, two to a byte with the low nibble first, and one byte for a power of two.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..._errors import Error
from .rearrange import reshaped
from .tensor import BF16, F32, Array, Tensor

BLOCK_BYTES = 16
_EXPONENT_BIAS, _NAN_EXPONENT = 127, 255
_LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(F32)
LEVELS_OF_BYTES = np.stack([np.tile(_LEVELS, 16), np.repeat(_LEVELS, 16)], axis=1)
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def _in_gguf_order(codes: Array) -> Array:
    """There, byte i of a block has the values i and i + 16."""
    first, second = np.ascontiguousarray(codes).view("<u8").reshape(-1, 2).T  # the halves of each block
    even = (first & _LOW_NIBBLES) | (second & _LOW_NIBBLES) << 4
    odd = (first >> 4 & _LOW_NIBBLES) | (second & ~_LOW_NIBBLES)
    pairs = even.view(np.uint8) | odd.view(np.uint8).astype("<u2") << 8
    return np.asarray(pairs.view(np.uint8).reshape(-1, BLOCK_BYTES))


@dataclass(frozen=True)
class Mxfp4(Tensor):
    """It reads as BF16, which holds each value exactly."""

    type: ClassVar[Type] = Type.MXFP4
    codes: Tensor  # with the same rows, as are the exponents
    exponents: Tensor

    @classmethod
    def of(cls, blocks: Tensor, scales: Tensor) -> Self:
        """From [..., row, block, 16] and [..., row, block]."""
        codes = reshaped(blocks, (*scales.shape[:-1], scales.row_size * BLOCK_BYTES))
        return cls(blocks.name, blocks.path, BF16, (*codes.shape[:-1], 2 * codes.row_size), codes, scales)

    def _read_exponents(self, first: int, count: int) -> Array:
        exponents = self.exponents.read(first, count).view(np.uint8).reshape(-1, 1)
        if (exponents == _NAN_EXPONENT).any():
            raise Error(f"{self.exponents.origin} has a scale that is NaN. Get or save the weights again.")
        return exponents

    def floats(self, first: int = 0, count: int | None = None) -> Array:
        count = self.rows if count is None else count
        scales = np.ldexp(np.float32(1), self._read_exponents(first, count).astype(np.int32) - _EXPONENT_BIAS)
        levels = LEVELS_OF_BYTES.take(self.codes.read(first, count), axis=0).reshape(len(scales), 2 * BLOCK_BYTES)
        return np.asarray(levels * scales).reshape(count, self.row_size)

    def read(self, first: int, count: int) -> Array:
        return self.floats(first, count).astype(BF16)

    def blocks(self, first: int, count: int) -> Array:
        """The bytes of these rows in a GGUF file."""
        return np.hstack([self._read_exponents(first, count), _in_gguf_order(self.codes.read(first, count))]).ravel()


def with_rows_changed(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """For a change that only picks or moves whole rows, which leaves MXFP4 as it is."""
    if not isinstance(tensor, Mxfp4):
        return change(tensor)
    codes, exponents = change(tensor.codes), change(tensor.exponents)
    return replace(tensor, shape=(*codes.shape[:-1], tensor.row_size), codes=codes, exponents=exponents)
