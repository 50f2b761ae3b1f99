"""The ways in which an adapter changes a tensor. Each result is read on demand."""

from dataclasses import dataclass, replace

import numpy as np

from .factored import Factored, Factors
from .rearrange import Order, reshaped, row_range, take_columns, transposed
from .tensor import F32, Array, Tensor


def as_matrix(tensor: Tensor) -> Tensor:
    """A convolution's kernel gets one row for each output."""
    return tensor if len(tensor.shape) <= 2 else reshaped(tensor, (tensor.shape[0], tensor.size // tensor.shape[0]))


@dataclass(frozen=True)
class Update(Factors):
    """What LoRA adds to a matrix."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.rows, self.right.row_size

    def transposed(self) -> "Update":
        return Update(transposed(self.right), transposed(self.left), self.scale)

    def of_expert(self, expert: int, experts: int) -> "Update":
        """One pair may hold all of a layer's experts: `right` one after another, and `left` interleaved."""
        rank = self.right.rows // experts
        left = take_columns(self.left, Order.grid(rank, experts).part(1, expert))
        return Update(left, row_range(self.right, expert * rank, rank), self.scale)

    def of_rows(self, first: int, count: int) -> "Update":
        return replace(self, left=row_range(self.left, first, count))

    def added_to(self, matrix: Tensor) -> Tensor:
        if isinstance(matrix, Factored) and not matrix.updates:
            return Factored.of(self)

        def read(first: int, count: int) -> Array:
            product = self.left.floats(first, count).astype(np.float64) @ self.right.floats().astype(np.float64)
            return np.asarray(matrix.floats(first, count) + self.scale * product, F32)

        return matrix.derive(read, F32)


def with_row_norms(matrix: Tensor, norms: Tensor) -> Tensor:
    """DoRA trains the norm of each output's weights apart from their direction."""

    def read(first: int, count: int) -> Array:
        rows, wanted = matrix.floats(first, count).astype(np.float64), norms.floats().reshape(-1, 1)
        return np.asarray(rows * wanted[first : first + count] / np.linalg.norm(rows, axis=1, keepdims=True), F32)

    return matrix.derive(read, F32)


def with_column_norms(matrix: Tensor, norms: Tensor) -> Tensor:
    """The same for an embedding, whose outputs are its columns. This reads it once, at once."""
    squares = sum(np.square(matrix.floats(*slab), dtype=np.float64).sum(0) for slab in matrix.slabs())
    factors = norms.floats().ravel() / np.sqrt(squares)
    return matrix.derive(lambda first, count: np.asarray(matrix.floats(first, count) * factors, F32), F32)


def with_scaled_sum(vector: Tensor, added: Tensor, scale: float) -> Tensor:
    return vector.derive(lambda *rows: vector.floats(*rows) + scale * added.floats(*rows), F32)


def with_rows_replaced(matrix: Tensor, numbers: list[int], rows: Tensor) -> Tensor:
    """The matrix grows to hold them. The caller sees to it that they leave no gap."""
    places = np.array(numbers)

    def read(first: int, count: int) -> Array:
        values = np.empty((count, matrix.row_size), F32)
        if (kept := min(count, matrix.rows - first)) > 0:
            values[:kept] = matrix.floats(first, kept)
        for index in np.flatnonzero((first <= places) & (places < first + count)):
            values[places[index] - first] = rows.floats(int(index), 1)
        return values

    return matrix.derive(read, F32, (max(matrix.rows, max(numbers) + 1), matrix.row_size))
