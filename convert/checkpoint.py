"""Finds the tensors in a checkpoint's safetensors files, and reads them a few rows at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from .._errors import Error
from .source import REMEDY_DAMAGED, Folder, expecting_layout, read_json, refuse_lfs_pointer

LARGEST_HEADER = 100_000_000  # the format's own limit
VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    size: int

    def float_type(self) -> Type:
        """Also checks that the tensor is plain floats, since packed or scaled weights must never be cast."""
        if self.dtype not in VALUE_BYTES:
            raise Error(f"{self.path}: {self.name} is {self.dtype}. Use a checkpoint in F32, F16 or BF16.")
        if self.size != math.prod(self.shape) * VALUE_BYTES[self.dtype]:
            raise Error(f"{self.path}: {self.name} has {self.size} bytes for the shape {self.shape}. {REMEDY_DAMAGED}")
        return Type[self.dtype]

    def read(self, first: int, count: int) -> NDArray[Any]:
        """The bits of `count` values. Reading, unlike mapping, leaves no pages behind in this process."""
        width = VALUE_BYTES[self.dtype]
        values = np.fromfile(self.path, f"<u{width}", count, offset=self.start + first * width)
        if len(values) < count:
            raise Error(f"{self.path} was cut short while it was being read. {REMEDY_DAMAGED}")
        return values

    def equals(self, other: "StoredTensor") -> bool:
        count, step = math.prod(self.shape), 1 << 22
        return (self.float_type(), self.shape) == (other.float_type(), other.shape) and all(
            np.array_equal(self.read(at, min(step, count - at)), other.read(at, min(step, count - at)))
            for at in range(0, count, step)
        )


def _whole_numbers(values: list[Any]) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"{values!r:.80} should be whole numbers")
    return tuple(values)


def _read_header(path: Path) -> tuple[Any, int]:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > LARGEST_HEADER:
            raise Error(f"{path} is not a safetensors file: it claims a header of {length} bytes. {REMEDY_DAMAGED}")
        if 8 + length > path.stat().st_size:
            raise Error(f"{path} is truncated inside its header. {REMEDY_DAMAGED}")
        try:
            return json.loads(file.read(length)), 8 + length
        except (ValueError, RecursionError):
            raise Error(f"{path} is not a safetensors file: its header is not JSON. {REMEDY_DAMAGED}") from None


def _read_file(path: Path) -> list[StoredTensor]:
    header, data_start = _read_header(path)
    tensors = []
    with expecting_layout(path):
        for name, entry in header.items():
            if name != "__metadata__":
                (start, end), shape = _whole_numbers(entry["data_offsets"]), _whole_numbers(entry["shape"])
                tensors.append(StoredTensor(name, path, str(entry["dtype"]), shape, data_start + start, end - start))
    end = data_start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start != end or tensor.size < 0:
            raise Error(f"{path}: {tensor.name} does not start where the tensor before it ends. {REMEDY_DAMAGED}")
        end += tensor.size
    if end != (size := path.stat().st_size):
        fault = "is truncated" if size < end else "has stray data at its end"
        raise Error(f"{path} {fault}: it has {size} bytes, and its header describes {end}. {REMEDY_DAMAGED}")
    return tensors


def _weight_files(source: Folder) -> list[Path]:
    """The files that transformers would take, in its order of preference."""
    if single := source.find("model.safetensors"):
        return [single]
    index = source.find("model.safetensors.index.json")
    if not index:
        raise Error(
            f"{source.location} has neither model.safetensors nor model.safetensors.index.json. "
            "If its weights are .bin files, load it with transformers and call save_pretrained."
        )
    with expecting_layout(index):
        names = sorted({PurePosixPath(name) for name in read_json(index)["weight_map"].values()})
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise Error(f"{index} names {name}, which is outside the checkpoint. {REMEDY_DAMAGED}")
    return [source.require(str(name), f"{index.name} lists it. Download that shard.") for name in names]


def read_tensors(source: Folder) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(source):
        for tensor in _read_file(path):
            if (earlier := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise Error(f"{tensor.name} is in both {earlier.path} and {path}. {REMEDY_DAMAGED}")
    return tensors
