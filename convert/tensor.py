"""A tensor of the output, and where its values come from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from .checkpoint import StoredTensor


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # rows first, as in the checkpoint
    origin: str  # for messages
    source_type: Type
    read: Callable[[int, int], NDArray[Any]]  # (first value, count), in whole granules
    granule: int  # how many values must be read together

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def copied(name: str, stored: StoredTensor) -> Tensor:
    origin = f"{stored.path}: {stored.name}"
    return Tensor(name, stored.shape, origin, stored.float_type(), stored.read, stored.shape[-1])


def with_adjacent_rope_pairs(name: str, stored: StoredTensor, head_size: int) -> Tensor:
    """transformers pairs row i of a head with row i + head_size / 2. GGUF's `llama` wants the two side by side."""
    row = math.prod(stored.shape[1:])

    def read(first: int, count: int) -> NDArray[Any]:
        return np.ascontiguousarray(stored.read(first, count).reshape(-1, 2, head_size // 2, row).swapaxes(1, 2))

    return replace(copied(name, stored), read=read, granule=head_size * row)


def computed(name: str, values: NDArray[Any], origin: str) -> Tensor:
    flat = values.astype(np.float32).ravel()
    return Tensor(name, values.shape, origin, Type.F32, lambda first, count: flat[first : first + count], flat.size)
