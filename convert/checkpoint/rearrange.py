"""Joins, splits and reorders tensors. Each result is read on demand, with little more memory than the rows take."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np

from .factored import Factored, Factors
from .tensor import F32, Array, Stored, Tensor

MOST_READ_FOR_EACH_ROW = 2  # rows that lie further apart are fetched in several reads


@dataclass(frozen=True)
class Order:
    """A sequence of row or column numbers, held as NumPy holds a view: its size does not grow with its length.

    Order.grid(2, 3)                  0 1 2 3 4 5
    Order.grid(2, 3).swapped(0, 1)    0 3 1 4 2 5
    Order.grid(2, 3).part(1, 2)       2 5
    """

    lengths: tuple[int, ...]
    steps: tuple[int, ...]
    start: int = 0

    @classmethod
    def grid(cls, *lengths: int) -> Self:
        """The numbers from 0 on, laid out as an array of this shape."""
        return cls(lengths, tuple(math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))))

    def swapped(self, first_axis: int, second_axis: int) -> Self:
        axes = list(range(len(self.lengths)))
        axes[first_axis], axes[second_axis] = second_axis, first_axis
        lengths = tuple(self.lengths[axis] for axis in axes)
        steps = tuple(self.steps[axis] for axis in axes)
        return replace(self, lengths=lengths, steps=steps)

    def part(self, axis: int, first: int, count: int = 1) -> Self:
        """Keeps `count` places along an axis, from `first` on."""
        lengths = (*self.lengths[:axis], count, *self.lengths[axis + 1 :])
        return replace(self, lengths=lengths, start=self.start + first * self.steps[axis])

    def __len__(self) -> int:
        return math.prod(self.lengths)

    def numbers(self, first: int, count: int) -> Array:
        places = np.unravel_index(np.arange(first, first + count), self.lengths)
        return np.asarray(self.start + sum(place * step for place, step in zip(places, self.steps, strict=True)))


def _shape_with_rows(tensor: Tensor, rows: int) -> tuple[int, ...]:
    return (rows, tensor.row_size) if len(tensor.shape) > 1 else (rows,)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The same values in the same order."""
    row_size = shape[-1] if len(shape) > 1 else 1
    if isinstance(tensor, Factored) and shape[-1] == tensor.row_size:  # a vector stays a matrix of one row
        return replace(tensor, shape=shape if len(shape) > 1 else (1, *shape))

    def read(first: int, count: int) -> Array:
        first_row, skipped = divmod(first * row_size, tensor.row_size)
        size = count * row_size
        rows = math.ceil((skipped + size) / tensor.row_size)
        return tensor.read(first_row, rows).ravel()[skipped : skipped + size]

    return tensor.derive(read, shape=shape)


def row_range(tensor: Tensor, start: int, rows: int) -> Tensor:
    """As a matrix, or as a vector if it was one."""
    shape = _shape_with_rows(tensor, rows)
    if isinstance(tensor, Factored):
        return tensor.with_rows(slice(start, start + rows))
    if isinstance(tensor, Stored):  # which stays in its file, where it can be transposed cheaply
        row_step = tensor.strides[0] if tensor.strides else tensor.row_size
        return replace(tensor, shape=shape, start=tensor.start + start * row_step * tensor.dtype.itemsize)
    return tensor.derive(lambda first, count: tensor.read(start + first, count), shape=shape)


def split_rows(tensor: Tensor, parts: int) -> list[Tensor]:
    """Into equal parts."""
    rows = tensor.rows // parts
    return [row_range(tensor, part * rows, rows) for part in range(parts)]


def _read_scattered(tensor: Tensor, numbers: Array) -> Array:
    lowest, highest = int(numbers.min()), int(numbers.max())
    span = highest - lowest + 1
    if span <= MOST_READ_FOR_EACH_ROW * len(numbers):
        return tensor.read(lowest, span).take(numbers - lowest, axis=0)
    rows = np.empty((len(numbers), tensor.row_size), tensor.dtype)
    is_low = numbers <= (lowest + highest) // 2
    for half in (is_low, ~is_low):
        rows[half] = _read_scattered(tensor, numbers[half])
    return rows


def take_rows(tensor: Tensor, order: Order) -> Tensor:
    """As a matrix, or as a vector if it was one."""
    if isinstance(tensor, Factored):
        return tensor.with_rows(order.numbers(0, len(order)))

    def read(first: int, count: int) -> Array:
        return _read_scattered(tensor, order.numbers(first, count))

    return tensor.derive(read, shape=_shape_with_rows(tensor, len(order)))


def take_columns(tensor: Tensor, order: Order) -> Tensor:
    """Of a matrix, or of each in a stack."""
    if isinstance(tensor, Factored):
        updates = tuple(replace(each, right=take_columns(each.right, order)) for each in tensor.updates)
        return replace(tensor, shape=(*tensor.shape[:-1], len(order)), updates=updates)

    def read(first: int, count: int) -> Array:
        columns, rows = order.numbers(0, len(order)), row_range(tensor, first, count)
        return np.concatenate([rows.read(*slab).take(columns, axis=1) for slab in rows.slabs()])

    return tensor.derive(read, shape=(*tensor.shape[:-1], len(order)))


def join_rows(parts: Sequence[Tensor]) -> Tensor:
    """One below the other. Parts of different types give F32."""
    if len(factored := [part for part in parts if isinstance(part, Factored)]) == len(parts):
        return Factored.joined(factored)
    starts = [0, *accumulate(part.rows for part in parts)]
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else F32

    def read(first: int, count: int) -> Array:
        pieces, row, end = [], first, first + count
        while row < end:
            index = bisect_right(starts, row) - 1
            rows = min(end, starts[index + 1]) - row
            pieces.append(parts[index].read(row - starts[index], rows).astype(dtype, copy=False))
            row += rows
        return np.concatenate(pieces)

    joined = parts[0].derive(read, dtype, _shape_with_rows(parts[0], starts[-1]))
    if all(part.name == joined.name for part in parts):
        return joined
    return replace(joined, name=f"{joined.name}, or a tensor that is joined to it,")


def join_columns(parts: Sequence[Tensor]) -> Tensor:
    """Matrices side by side, in F32."""
    shape = (parts[0].rows, sum(part.row_size for part in parts))
    return parts[0].derive(lambda first, count: np.hstack([part.floats(first, count) for part in parts]), F32, shape)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Along a new first dimension."""
    return reshaped(join_rows(parts), (len(parts), *parts[0].shape))


def transposed(tensor: Tensor) -> Tensor:
    """A matrix, or each in a stack."""
    if len(tensor.shape) == 3:
        return stacked([transposed(matrix) for matrix in split_rows(tensor, tensor.shape[0])])
    if isinstance(tensor, Stored):
        return tensor.transposed()
    if isinstance(tensor, Factored):
        left, right = tensor.factors(max(tensor.rank, 1))
        return Factored.of(Factors(transposed(right), transposed(left), 1))

    def read(first: int, count: int) -> Array:
        columns = take_columns(tensor, Order.grid(tensor.row_size).part(0, first, count))
        return columns.read(0, tensor.rows).T

    return tensor.derive(read, shape=tensor.shape[::-1])
