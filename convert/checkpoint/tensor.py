"""Tensors whose values are read on demand: those in a file, and those worked out from others."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._errors import Error

SLAB_VALUES = 1 << 20  # a few megabytes for each thread, and a few milliseconds of work
MAPPED_BYTES = 8 << 20  # mapped pages count as this process's memory

F32, F16, BF16 = map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))
FLOATS = (F32, F16, BF16)

Array = NDArray[Any]
Reader = Callable[[int, int], Array]


def groups_in(count: int, size: int) -> int:
    """The last may be short."""
    return (count + size - 1) // size


def rounded_up(count: int, multiple: int) -> int:
    return groups_in(count, multiple) * multiple


@dataclass(frozen=True)
class Tensor(ABC):
    """A row runs along the last dimension. A vector counts as a column, so that a bias lines up with its matrix."""

    name: str  # in the checkpoint
    path: Path
    dtype: "np.dtype[Any]"
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, first: int, count: int) -> Array:
        """The rows from `first` on, as [count, row_size]."""

    @property
    def origin(self) -> str:
        return f"{self.path}: {self.name}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_size(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1]) if len(self.shape) > 1 else self.size

    def floats(self, first: int = 0, count: int | None = None) -> Array:
        return self.read(first, self.rows if count is None else count).astype(F32, copy=False)

    def slabs(self) -> Iterator[tuple[int, int]]:
        step = max(SLAB_VALUES // max(self.row_size, 1), 1)
        return ((first, min(step, self.rows - first)) for first in range(0, self.rows, step))

    def derive(self, reader: Reader, dtype: DTypeLike | None = None, shape: tuple[int, ...] | None = None) -> "Tensor":
        return Derived(
            self.name, self.path, np.dtype(self.dtype if dtype is None else dtype), shape or self.shape, reader
        )

    def equals(self, other: "Tensor") -> bool:
        return self is other or (
            self.shape == other.shape
            and all(np.array_equal(self.floats(*slab), other.floats(*slab)) for slab in self.slabs())
        )


@dataclass(frozen=True)
class Derived(Tensor):
    reader: Reader

    def read(self, first: int, count: int) -> Array:
        return self.reader(first, count).reshape(count, self.row_size)


@dataclass(frozen=True)
class Stored(Tensor):
    start: int  # in the file
    strides: tuple[int, int] | None = None  # values from row to row and from column to column, unless it is packed

    def read(self, first: int, count: int) -> Array:
        try:
            if self.strides:
                return self._gather(first, count, *self.strides)
            offset = self.start + first * self.row_size * self.dtype.itemsize
            return np.fromfile(self.path, self.dtype, count * self.row_size, offset=offset).reshape(
                count, self.row_size
            )
        except ValueError:
            raise Error(
                f"{self.path} was cut short while it was being read. Convert it when nothing writes to it."
            ) from None

    def _gather(self, first: int, count: int, down: int, across: int) -> Array:
        width, values = self.dtype.itemsize, np.empty((count, self.row_size), self.dtype)
        band = max(MAPPED_BYTES // max(across * width, 1), 1)
        for column in range(0, self.row_size, band):
            part = values[:, column : column + band]
            span = (count - 1) * down + (part.shape[1] - 1) * across + 1
            mapped = np.memmap(
                self.path, np.uint8, "r", self.start + (first * down + column * across) * width, span * width
            )
            part[:] = np.ndarray(part.shape, self.dtype, mapped, strides=(down * width, across * width))
        return values

    def transposed(self) -> "Stored":
        down, across = self.strides or (self.row_size, 1)
        return replace(self, shape=self.shape[::-1], strides=(across, down)) if len(self.shape) == 2 else self


Weights = dict[str, Tensor]


def in_groups(size: int, rows: int, reader: Reader) -> Reader:
    """Serves any rows from a reader that needs whole groups of them. The last group may be short."""

    def read(first: int, count: int) -> Array:
        skipped = first % size
        start, end = first - skipped, min(rounded_up(first + count, size), rows)
        groups = reader(start, end - start).reshape(end - start, -1)
        return groups[skipped : skipped + count]

    return read


def computed(name: str, path: Path, values: Array) -> Tensor:
    return Derived(name, path, F32, values.shape, lambda first, count: values[first : first + count].astype(F32))
