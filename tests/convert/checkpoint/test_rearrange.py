"""Joining, splitting and reordering tensors, judged by NumPy."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ggsmith._convert.checkpoint import tensor as tensors
from ggsmith._convert.checkpoint.rearrange import (
    Order,
    join_rows,
    reshaped,
    row_range,
    split_rows,
    stacked,
    take_columns,
    take_rows,
    transposed,
)
from ggsmith._convert.checkpoint.tensor import BF16, F16, F32, Derived, Stored


@pytest.fixture(params=["packed", "strided", "derived"])
def random_tensor(request, tmp_path, monkeypatch):
    """Makes a tensor of a shape, held in one of the three ways, and gives its values too."""
    monkeypatch.setattr(tensors, "SLAB_VALUES", 50)
    generator = np.random.default_rng(0)

    def make(*shape, dtype=BF16):
        values = generator.standard_normal(shape).astype(dtype)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.bin"
        tensor = Stored(path.name, path, dtype, shape, start=8)
        rows = values.reshape(tensor.rows, tensor.row_size)
        if request.param == "strided":
            rows, tensor = rows.T, replace(tensor, strides=(1, tensor.rows))
        path.write_bytes(bytes(8) + rows.tobytes())
        return tensor.derive(tensor.read) if request.param == "derived" else tensor, values

    return make


def assert_holds(tensor, want):
    """Read whole, and in random runs of rows."""
    assert (tensor.shape, tensor.dtype) == (want.shape, want.dtype)
    rows, generator = want.reshape(tensor.rows, tensor.row_size), np.random.default_rng(1)
    runs = [(0, tensor.rows), *(sorted(generator.choice(tensor.rows + 1, 2, replace=False)) for _ in range(6))]
    for start, end in runs:
        got = tensor.read(int(start), int(end - start))
        assert got.dtype == want.dtype and np.array_equal(got, rows[start:end])


def random_order(generator):
    """A grid with axes swapped and cut, the numbers that NumPy gets in the same way, and the size of the grid."""
    lengths = generator.integers(1, 7, generator.integers(1, 5)).tolist()
    order, numbers = Order.grid(*lengths), np.arange(np.prod(lengths)).reshape(lengths)
    size = numbers.size
    for _ in range(3):
        axis, other = generator.integers(len(lengths), size=2).tolist()
        order, numbers = order.swapped(axis, other), numbers.swapaxes(axis, other)
        if generator.random() < 0.4:
            start, end = sorted(generator.choice(numbers.shape[axis] + 1, 2, replace=False).tolist())
            order, numbers = order.part(axis, start, end - start), numbers.take(range(start, end), axis)
    return order, numbers.ravel(), size


def test_random_orders_of_rows_and_columns_match_numpy(random_tensor):
    generator = np.random.default_rng(2)
    for _ in range(20):
        order, numbers, size = random_order(generator)
        for shape in ((size,), (size, 3)):
            tensor, values = random_tensor(*shape)
            assert_holds(take_rows(tensor, order), values[numbers])
        tensor, values = random_tensor(2, 5, size)
        assert_holds(take_columns(tensor, order), values[..., numbers])


@pytest.mark.parametrize("rest", [(), (5,)], ids=["vectors", "matrices"])
def test_joining_stacking_and_splitting_match_numpy(random_tensor, rest):
    parts, values = zip(*(random_tensor(rows, *rest) for rows in (7, 1, 7, 12)), strict=True)
    assert_holds(join_rows(parts), np.concatenate(values))
    assert_holds(stacked([parts[0], parts[2]]), np.stack([values[0], values[2]]))
    assert_holds(row_range(parts[3], 2, 9), values[3][2:11])
    for got, want in zip(split_rows(parts[3], 3), np.split(values[3], 3), strict=True):
        assert_holds(got, want)


def test_parts_of_different_types_are_joined_without_loss(random_tensor):
    parts, values = zip(random_tensor(3, 4, dtype=F16), random_tensor(2, 4, dtype=BF16), strict=True)
    assert_holds(join_rows(parts), np.concatenate([each.astype(F32) for each in values]))


@pytest.mark.parametrize("shape", [(60,), (4, 15), (15, 4), (2, 3, 10)], ids=str)
def test_reshaping_matches_numpy(random_tensor, shape):
    tensor, values = random_tensor(10, 6)
    assert_holds(reshaped(tensor, shape), values.reshape(shape))


@pytest.mark.parametrize("shape", [(9, 14), (1, 5), (3, 9, 14)], ids=str)
def test_transposing_matches_numpy(random_tensor, shape):
    tensor, values = random_tensor(*shape)
    assert_holds(transposed(tensor), values.swapaxes(-1, -2))


def test_the_odd_rows_of_transposed_experts(random_tensor):
    """As gpt-oss stores its up matrices."""
    tensor, values = random_tensor(3, 8, 10)
    odd_rows = take_rows(transposed(tensor), Order.grid(3 * 5, 2).part(1, 1))
    assert_holds(reshaped(odd_rows, (3, 5, 8)), values.swapaxes(1, 2)[:, 1::2])


def test_the_last_rows_reordered_from_grouped_to_tiled_heads(random_tensor):
    """As Qwen3.5's value heads, below its queries and keys."""
    tensor, values = random_tensor(16 + 2 * 3 * 4, 5)
    tiled = take_rows(row_range(tensor, 16, 24), Order.grid(2, 3, 4).swapped(0, 1))
    want = np.vstack([values[:16], values[16:].reshape(2, 3, 4, 5).swapaxes(0, 1).reshape(24, 5)])
    assert_holds(join_rows([row_range(tensor, 0, 16), tiled]), want)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: take_rows(tensor, Order.grid(4, 1024).swapped(0, 1)),
        lambda tensor: take_rows(tensor, Order.grid(256, 16).part(1, 3)),
        lambda tensor: take_columns(tensor, Order.grid(64, 64).part(1, 3)),
        lambda tensor: stacked([tensor, tensor]),
        transposed,
    ],
    ids=["rows far apart", "few rows", "few columns", "stacked", "transposed"],
)
def test_a_slab_takes_memory_for_a_few_slabs_only(monkeypatch, change):
    """The whole tensor has 256 of them."""
    monkeypatch.setattr(tensors, "SLAB_VALUES", 1 << 16)
    large = Derived("large", Path(), F32, (4096, 4096), lambda first, count: np.ones((count, 4096), F32))
    tracemalloc.start()
    try:
        changed = change(large)
        changed.read(*next(changed.slabs()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * tensors.SLAB_VALUES * F32.itemsize
