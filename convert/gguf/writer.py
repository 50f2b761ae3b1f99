"""Lays out a GGUF file: the header's bytes, and each tensor's final place."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from gguf import GGMLQuantizationType as Type

from ..checkpoint.tensor import Tensor, rounded_up

# A Python type decides the GGUF type: an int is UINT32, but INT32 in a list, and a float is FLOAT32.
Value = bool | int | float | str | list[bool] | list[int] | list[float] | list[str]
Metadata = dict[str, Value]


class Int32(int):
    """For the few keys that llama.cpp reads as signed."""


class Uint8(int):
    """For a list of bytes."""


class Uint64(int):
    """For the constants of a hash."""


class Float64(float):
    """For numbers that FLOAT32 would round."""


# The struct module's letter for each type of number.
NUMBER_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


def _type_of(value: object, in_list: bool) -> GGUFValueType:
    if isinstance(value, bool):
        return GGUFValueType.BOOL
    if isinstance(value, Uint8):
        return GGUFValueType.UINT8
    if isinstance(value, Uint64):
        return GGUFValueType.UINT64
    if isinstance(value, Float64):
        return GGUFValueType.FLOAT64
    if isinstance(value, int):
        return GGUFValueType.INT32 if in_list or isinstance(value, Int32) else GGUFValueType.UINT32
    return GGUFValueType.FLOAT32 if isinstance(value, float) else GGUFValueType.STRING


def bytes_of(type_: Type, count: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[type_]
    return count // block_values * block_bytes


@dataclass(frozen=True)
class Placed:
    name: str
    tensor: Tensor
    type: Type
    offset: int  # from the end of the header


@dataclass(frozen=True)
class Layout:
    header: bytes
    tensors: list[Placed]
    size: int

    def described(self) -> dict[str, Any]:
        """For a dry run, in the fields of `inspect`."""
        tensors = [
            {
                "name": p.name,
                "type": p.type.name,
                "shape": [*p.tensor.shape[::-1]],
                "bytes": bytes_of(p.type, p.tensor.size),
            }
            for p in self.tensors
        ]
        return {"bytes": self.size, "tensors": tensors}


def aligned(size: int, alignment: int = GGUF_DEFAULT_ALIGNMENT) -> int:
    return rounded_up(size, alignment)


def _item(type_: GGUFValueType, value: object) -> bytes:
    if isinstance(value, str):
        encoded = value.encode()
        return struct.pack("<Q", len(encoded)) + encoded
    return struct.pack(f"<{NUMBER_FORMATS[type_]}", value)


def entry(key: str, value: Value, type_: GGUFValueType | None = None) -> bytes:
    """`type_` is that of the value, or of its items."""
    name = _item(GGUFValueType.STRING, key)
    if isinstance(value, list):
        if type_ is None:
            type_ = _type_of(value[0], in_list=True) if value else GGUFValueType.STRING
        items = b"".join(_item(type_, item) for item in value)
        return name + struct.pack("<IIQ", GGUFValueType.ARRAY, type_, len(value)) + items
    if type_ is None:
        type_ = _type_of(value, in_list=False)
    return name + struct.pack("<I", type_) + _item(type_, value)


def description(name: str, shape: tuple[int, ...], type_: Type, offset: int) -> bytes:
    """`shape` ends with the row's length."""
    return _item(GGUFValueType.STRING, name) + struct.pack(
        f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_, offset
    )


def header_of(entries: list[bytes], descriptions: list[bytes], alignment: int = GGUF_DEFAULT_ALIGNMENT) -> bytes:
    header = b"".join([struct.pack("<4sIQQ", b"GGUF", 3, len(descriptions), len(entries)), *entries, *descriptions])
    return header.ljust(aligned(len(header), alignment), b"\0")


def entries_of(metadata: Mapping[str, Value]) -> list[bytes]:
    return [entry(key, value) for key, value in metadata.items()]


def lay_out(entries: list[bytes], tensors: Iterable[tuple[str, Tensor, Type]]) -> Layout:
    placed, data_size = [], 0
    for name, tensor, type_ in tensors:
        placed.append(Placed(name, tensor, type_, data_size))
        data_size += aligned(bytes_of(type_, tensor.size))
    header = header_of(entries, [description(p.name, p.tensor.shape, p.type, p.offset) for p in placed])
    return Layout(header, placed, len(header) + data_size)
