"""Lays out a GGUF file: the header's bytes, and each tensor's final place."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from gguf import GGMLQuantizationType as Type

from .tensor import Tensor

# A Python type decides the GGUF type: an int is UINT32, but INT32 in a list, and a float is FLOAT32.
Value = bool | int | float | str | list[str] | list[int]
Metadata = dict[str, Value]


def bytes_of(type_: Type, count: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[type_]
    return count // block_values * block_bytes


@dataclass(frozen=True)
class Placed:
    tensor: Tensor
    type: Type
    offset: int  # from the end of the header


@dataclass(frozen=True)
class Layout:
    header: bytes
    tensors: list[Placed]
    size: int


def _aligned(size: int) -> int:
    return size + -size % GGUF_DEFAULT_ALIGNMENT


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: Value) -> bytes:
    if isinstance(value, bool):
        return struct.pack("<I?", GGUFValueType.BOOL, value)
    if isinstance(value, int):
        return struct.pack("<II", GGUFValueType.UINT32, value)
    if isinstance(value, float):
        return struct.pack("<If", GGUFValueType.FLOAT32, value)
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _string(value)
    kind = GGUFValueType.INT32 if value and isinstance(value[0], int) else GGUFValueType.STRING
    items = (_string(item) if isinstance(item, str) else struct.pack("<i", item) for item in value)
    return struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(value)) + b"".join(items)


def _description(placed: Placed) -> bytes:
    shape = placed.tensor.shape[::-1]
    return _string(placed.tensor.name) + struct.pack(
        f"<I{len(shape)}QIQ", len(shape), *shape, placed.type, placed.offset
    )


def lay_out(metadata: Metadata, tensors: Iterable[tuple[Tensor, Type]]) -> Layout:
    placed, data_size = [], 0
    for tensor, type_ in tensors:
        placed.append(Placed(tensor, type_, data_size))
        data_size += _aligned(bytes_of(type_, tensor.size))
    header = b"".join(
        [
            struct.pack("<4sIQQ", b"GGUF", 3, len(placed), len(metadata)),
            *(_string(key) + _value(value) for key, value in metadata.items()),
            *map(_description, placed),
        ]
    )
    header = header.ljust(_aligned(len(header)), b"\0")
    return Layout(header, placed, len(header) + data_size)
