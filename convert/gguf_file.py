"""An existing GGUF file, whoever wrote it. The engine's reader checks it first."""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from .. import _native
from .._errors import Error
from .weights.tensor import F32, Array, Tensor
from .writer import NUMBER_FORMATS, bytes_of

FIRST_ENTRY = 24  # after the magic, the version and two counts


@dataclass(frozen=True)
class Encoded(Tensor):
    type: Type
    start: int  # in the file

    def read(self, first: int, count: int) -> Array:
        start, end, block = first * self.row_size, (first + count) * self.row_size, gguf.GGML_QUANT_SIZES[self.type][0]
        skipped, size = bytes_of(self.type, start), bytes_of(self.type, end + -end % block)
        blocks = np.fromfile(self.path, np.uint8, size - skipped, offset=self.start + skipped)
        try:
            values = gguf.dequantize(blocks, self.type)
        except NotImplementedError:
            raise Error(f"{self.origin} is {self.type.name}, which cannot be decoded. Use another type.") from None
        return values[start % block :][: end - start].reshape(count, self.row_size)


@dataclass(frozen=True)
class Entry:
    type: GGUFValueType  # of the value, or of its items
    is_list: bool
    encoded: bytes  # with its key


class GgufFile:
    def __init__(self, path: Path) -> None:
        described = _native.inspect(path)
        self.path = path
        self.metadata: dict[str, Any] = described["metadata"]
        self.tensors = {
            t["name"]: Encoded(t["name"], path, F32, tuple(t["shape"][::-1]), Type[t["type"]], t["offset"])
            for t in described["tensors"]
        }

    def entries(self) -> dict[str, Entry]:
        """Exactly as they are stored, which `metadata` is not: JSON has no NaN, widths of numbers or broken UTF-8."""
        found, at = {}, FIRST_ENTRY
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:

            def take(letter: str) -> int:
                nonlocal at
                at += struct.calcsize(letter)
                return int(struct.unpack_from(f"<{letter}", content, at - struct.calcsize(letter))[0])

            for key in self.metadata:
                start, at = at, take("Q") + at
                is_list = (type_ := GGUFValueType(take("I"))) == GGUFValueType.ARRAY
                type_, count = (GGUFValueType(take("I")), take("Q")) if is_list else (type_, 1)
                if type_ == GGUFValueType.STRING:
                    for _ in range(count):
                        at = take("Q") + at
                else:
                    at += count * struct.calcsize(NUMBER_FORMATS[type_])
                found[key] = Entry(type_, is_list, content[start:at])
        return found
