"""Finds the tensors in a safetensors file."""

import json
import math
from pathlib import Path
from typing import Any

from ..._errors import Error
from .dtypes import IN_SAFETENSORS
from .source import REMEDY_DAMAGED, REMEDY_MISWRITTEN, expecting_layout, whole_numbers
from .tensor import Stored

LARGEST_HEADER = 100_000_000  # the format's own limit


def _read_header(path: Path) -> tuple[Any, int]:
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start.startswith(b"PK\x03\x04"):
            raise Error(f"{path} is not a safetensors file, but one from torch.save. Rename it as the .bin file.")
        if length > LARGEST_HEADER:
            raise Error(f"{path} is not a safetensors file: it claims a header of {length} bytes. {REMEDY_DAMAGED}")
        if 8 + length > path.stat().st_size:
            raise Error(f"{path} is truncated inside its header. {REMEDY_DAMAGED}")
        try:
            return json.loads(file.read(length)), 8 + length
        except (ValueError, RecursionError):
            raise Error(f"{path} is not a safetensors file: its header is not JSON. {REMEDY_DAMAGED}") from None


def _tensor(path: Path, name: str, entry: dict[str, Any], data_start: int) -> Stored:
    (start, end), shape = whole_numbers(entry["data_offsets"]), whole_numbers(entry["shape"])
    if (dtype := IN_SAFETENSORS.get(entry["dtype"])) is None:
        raise Error(f"{path}: {name} has the type {entry['dtype']}. Use a checkpoint in F32, F16, BF16 or FP8.")
    if end - start != math.prod(shape) * dtype.itemsize:
        raise Error(f"{path}: {name} has {end - start} bytes for the shape {shape}. {REMEDY_MISWRITTEN}")
    return Stored(name, path, dtype, shape, data_start + start)


def tensors_of_header(header: Any, path: Path, data_start: int) -> list[Stored]:
    with expecting_layout(path):
        return [_tensor(path, name, entry, data_start) for name, entry in header.items() if name != "__metadata__"]


def read_safetensors(path: Path) -> list[Stored]:
    header, end = _read_header(path)
    tensors = tensors_of_header(header, path, end)
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start != end:
            raise Error(f"{tensor.origin} does not start where the tensor before it ends. {REMEDY_MISWRITTEN}")
        end += tensor.size * tensor.dtype.itemsize
    if end != (size := path.stat().st_size):
        fault = "is truncated" if size < end else "has stray data at its end"
        raise Error(f"{path} {fault}: it has {size} bytes, and its header describes {end}. {REMEDY_DAMAGED}")
    return tensors
