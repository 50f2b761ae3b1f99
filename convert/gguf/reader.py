"""An existing GGUF file, whoever wrote it. The engine's reader checks it first."""

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from ..._binding import library
from ..._errors import Error
from ..._names import part_names
from ..checkpoint.tensor import F32, Array, Tensor, rounded_up
from .writer import NUMBER_FORMATS, bytes_of

FIRST_ENTRY = 24  # after the magic, the version and two counts


@dataclass(frozen=True)
class Encoded(Tensor):
    type: Type
    start: int  # in the file

    @property
    def block_size(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.type][0]

    def blocks(self, first: int, count: int) -> Array:
        """The bytes of the blocks that hold these rows. Only a vector's rows can be parts of a block."""
        start = bytes_of(self.type, first * self.row_size)
        end = bytes_of(self.type, rounded_up((first + count) * self.row_size, self.block_size))
        found = np.fromfile(self.path, np.uint8, end - start, offset=self.start + start)
        if len(found) < end - start:
            raise Error(f"{self.path} was cut short while it was being read. Copy or download it again.")
        return found

    def read(self, first: int, count: int) -> Array:
        try:
            values = gguf.dequantize(self.blocks(first, count), self.type)
        except NotImplementedError:
            raise Error(f"{self.origin} is {self.type.name}, which cannot be decoded. Use another type.") from None
        skipped = first * self.row_size % self.block_size
        return values[skipped : skipped + count * self.row_size].reshape(count, self.row_size)


@dataclass(frozen=True)
class Entry:
    type: GGUFValueType  # of the value, or of its items
    is_list: bool
    encoded: bytes  # with its key


def _next_integer(content: mmap.mmap, size: int) -> int:
    return int.from_bytes(content.read(size), "little")


def _skip_string(content: mmap.mmap) -> None:
    length = _next_integer(content, 8)
    content.seek(length, os.SEEK_CUR)


def _next_entry(content: mmap.mmap) -> Entry:
    start = content.tell()
    _skip_string(content)  # the key
    type_, count = GGUFValueType(_next_integer(content, 4)), 1
    is_list = type_ == GGUFValueType.ARRAY
    if is_list:
        type_ = GGUFValueType(_next_integer(content, 4))
        count = _next_integer(content, 8)
    if type_ == GGUFValueType.STRING:
        for _ in range(count):
            _skip_string(content)
    else:
        content.seek(count * struct.calcsize(NUMBER_FORMATS[type_]), os.SEEK_CUR)
    return Entry(type_, is_list, content[start : content.tell()])


def is_models_key(key: str) -> bool:
    """The others say how one file is laid out."""
    return not key.startswith("split.") and key != "general.alignment"


def _type_of(path: Path, tensor: dict[str, Any]) -> Type:
    if tensor["type"] not in Type.__members__:
        raise Error(
            f"{path}: tensor {tensor['name']} has the type {tensor['type']}, which is newer than the gguf package. "
            "Run `pip install --upgrade gguf`, or use a file of another type."
        )
    return Type[tensor["type"]]


class GgufFile:
    def __init__(self, path: Path) -> None:
        described = library.inspect(path)
        self.path, self.paths = path, [path]
        self.metadata: dict[str, Any] = described["metadata"]
        self.tensors = {
            t["name"]: Encoded(t["name"], path, F32, tuple(t["shape"][::-1]), _type_of(path, t), t["offset"])
            for t in described["tensors"]
        }

    @classmethod
    def joined(cls, path: Path) -> Self:
        """A whole model: with its other parts' tensors, if it is split."""
        file, names = cls(path), part_names(path.name)
        count, total = file.metadata.get("split.count", 0), file.metadata.get("split.tensors.count")
        if count in (0, 1):
            return file
        if file.metadata.get("split.no") != 0 or len(names) != count or names[0] != path.name:
            ending = f"-00001-of-{count:05}.gguf"
            raise Error(f"{path} is a part of a split model. Give the first, under a name that ends in {ending}.")
        for number, name in enumerate(names[1:], 1):
            if not path.with_name(name).is_file():
                raise Error(f"{path}: its part {name} is missing. Put all {count} parts in one folder.")
            part = cls(path.with_name(name))
            stated = [part.metadata.get(key) for key in ("split.no", "split.count", "split.tensors.count")]
            if stated != [number, count, total]:
                raise Error(f"{part.path} is not part {number + 1} of {path}. Download or convert the model again.")
            file.paths += part.paths
            file.tensors |= part.tensors
        if len(file.tensors) != total:
            raise Error(
                f"{path}: its parts have {len(file.tensors)} of {total} tensors. Download or convert the model again."
            )
        return file

    @property
    def type_name(self) -> str:
        """As its `general.file_type` has it, such as q4_k_m."""
        names = {int(each): each.name.partition("_")[2].lower() for each in gguf.LlamaFileType if "_" in each.name}
        label = self.metadata.get("general.file_type")
        return names.get(label, "unknown") if isinstance(label, int) else "unknown"

    def entries(self) -> dict[str, Entry]:
        """Exactly as they are stored, which `metadata` is not: JSON has no NaN, widths of numbers or broken UTF-8."""
        found = {}
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            content.seek(FIRST_ENTRY)
            for key in self.metadata:
                found[key] = _next_entry(content)
        return found
