"""Weights that stay on disk while a model runs in torch. Each operation reads what it needs, and keeps nothing.

An embedding reads its tokens' rows, a product reads a band of rows at a time, and indexing a stack reads one expert.
Any other operation reads the whole weight, so a model that is new to this file still gets the right answer.
"""

# ruff: noqa: SLF001 - torch documents these names for subclasses of its tensors

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from .._convert.checkpoint.tensor import Tensor

BAND_VALUES = 1 << 22

Reader = Callable[[int, int], torch.Tensor]  # from the start and the length of a range of the first dimension


class LazyWeight(torch.Tensor):  # type: ignore[misc]
    """F32 values that are never written."""

    read: Reader

    def __new__(cls, shape: Sequence[int], read: Reader) -> "LazyWeight":
        weight: LazyWeight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device="cpu")
        weight.read = read
        return weight

    def whole(self) -> torch.Tensor:
        return self.read(0, len(self))

    def bands(self) -> Iterator[tuple[int, int]]:
        step = max(BAND_VALUES // max(math.prod(self.shape[1:]), 1), 1)
        return ((first, min(step, len(self) - first)) for first in range(0, len(self), step))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Sees a call as it was written. A shortcut gives None for arguments that it does not serve."""
        with torch._C.DisableTorchFunctionSubclass():
            shortcut = _SHORTCUTS.get(function)
            result = shortcut(*args, **kwargs or {}) if shortcut else None
            return function(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Sees the calls that have no shortcut, once they need values."""
        if function is torch.ops.aten.detach.default:  # which is how it becomes a parameter
            return LazyWeight(args[0].shape, args[0].read)
        if function._schema.is_mutable and isinstance(args[0], LazyWeight):
            raise NotImplementedError(f"{function} would change a weight")
        args, kwargs = tree_map_only(LazyWeight, LazyWeight.whole, (args, kwargs or {}))
        return function(*args, **kwargs)


def lazy_weight(tensor: Tensor) -> torch.Tensor:
    """A vector is small, so it is read at once. Floats would round the constants of a hash."""
    if tensor.dtype == np.int64:
        return torch.tensor(tensor.read(0, tensor.rows).reshape(tensor.shape))
    if len(tensor.shape) < 2 or not tensor.size:
        return torch.tensor(tensor.floats().reshape(tensor.shape))
    rows = tensor.rows // tensor.shape[0]

    def read(first: int, count: int) -> torch.Tensor:
        values = np.require(tensor.floats(first * rows, count * rows), requirements=["C", "W"])
        return torch.from_numpy(values).reshape(count, *tensor.shape[1:])

    return LazyWeight(tensor.shape, read)


def _are_lazy(*tensors: Any) -> bool:
    return all(isinstance(tensor, LazyWeight) for tensor in tensors)


def _linear(inputs: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    if not _are_lazy(weight):
        return None
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    if outputs.numel():
        for first, count in weight.bands():
            outputs[..., first : first + count] = functional.linear(inputs, weight.read(first, count))
    return outputs if bias is None else outputs.add_(bias)


def _rows(weight: LazyWeight, indexes: torch.Tensor) -> torch.Tensor:
    distinct, places = indexes.unique(return_inverse=True)
    return torch.cat([weight.read(range(len(weight))[index], 1) for index in distinct.tolist()])[places]


def _embedding(ids: torch.Tensor, weight: LazyWeight, max_norm: float | None = None, **others: Any) -> Any:
    """The other options are about gradients."""
    return _rows(weight, ids) if max_norm is None and ids.numel() else None


def _item(weight: Any, index: Any) -> Any:
    if not _are_lazy(weight):
        return None
    if index is Ellipsis:
        return weight
    first, *others = index if isinstance(index, tuple) else (index,)
    if type(first) is int:
        return _rows(weight, torch.tensor(first))[tuple(others)]
    are_rows = isinstance(first, torch.Tensor) and first.dtype == torch.int64 and first.numel() and not others
    return _rows(weight, first) if are_rows else None


def _stack(parts: Sequence[Any], dim: int = 0) -> LazyWeight | None:
    if dim or not _are_lazy(*parts):
        return None
    parts = list(parts)
    return LazyWeight(
        (len(parts), *parts[0].shape), lambda first, count: torch.stack([p.whole() for p in parts[first:][:count]])
    )


def _read_across(parts: list[LazyWeight], first: int, count: int) -> torch.Tensor:
    """Of parts that lie one below the other."""
    pieces, start = [], 0
    for part in parts:
        low, high = max(first - start, 0), min(first + count - start, len(part))
        if low < high:
            pieces.append(part.read(low, high - low))
        start += len(part)
    return torch.cat(pieces)


def _cat(parts: Sequence[Any], dim: int = 0) -> LazyWeight | None:
    if not _are_lazy(*parts):
        return None
    parts, shape = list(parts), list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    if dim % len(shape) == 0:
        return LazyWeight(shape, functools.partial(_read_across, parts))
    return LazyWeight(shape, lambda first, count: torch.cat([part.read(first, count) for part in parts], dim))


def _transpose(weight: LazyWeight, dim0: int, dim1: int) -> LazyWeight:
    shape = list(weight.shape)
    shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    if dim0 % weight.ndim and dim1 % weight.ndim:
        return LazyWeight(shape, lambda first, count: weight.read(first, count).transpose(dim0, dim1))
    return LazyWeight(shape, lambda first, count: weight.whole().transpose(dim0, dim1)[first : first + count])


def _equal(weight: Any, other: Any) -> bool | None:
    """transformers asks this of tied weights that are stored twice."""
    if not _are_lazy(weight, other):
        return None
    return weight.shape == other.shape and all(weight.read(*band).equal(other.read(*band)) for band in weight.bands())


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.Tensor.__getitem__: _item,
    # transformers uses these as it loads a checkpoint.
    torch.stack: _stack,
    torch.cat: _cat,
    torch.transpose: _transpose,
    torch.equal: _equal,
}
