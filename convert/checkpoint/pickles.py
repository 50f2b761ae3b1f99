"""Finds the tensors in a file of torch.save, without torch and without running anything that the file names."""

import io
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..._errors import Error
from .dtypes import IN_TORCH
from .source import LARGEST_TEXT_FILE, REMEDY_DAMAGED, whole_numbers
from .tensor import Stored

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

Spans = dict[str, tuple[int, int]]  # each storage's start in the file, and its bytes


class _View(NamedTuple):
    storage: str
    dtype: str
    offset: int
    shape: list[int]
    strides: list[int]


class _Unpickler(pickle.Unpickler):
    """Every name in the file becomes a plain string, a container, or a fresh function that only records a tensor."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.item_bytes: dict[str, int] = {}

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key, _, _, *legacy_view = reference
        if any(legacy_view):
            raise _unsupported(self.path, "it has a view of a storage")
        self.item_bytes[key] = IN_TORCH[dtype].itemsize
        return key, dtype

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", _ if name in IN_TORCH:
                return name
            case "torch.storage", "UntypedStorage":
                return "uint8"
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage[0], storage[1], offset, shape, strides)
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, offset, shape, strides, *more: _View(storage[0], more[2], offset, shape, strides)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        raise Error(
            f"{self.path} holds more than weights: loading it would run {module}.{name}. "
            "Use a checkpoint in safetensors, or one that holds only a state dict."
        )


def _unsupported(path: Path, cause: str) -> Error:
    return Error(f"{path} cannot be read in place, since {cause}. Load it with torch, and save it as safetensors.")


def _small_member(file: IO[bytes], member: zipfile.ZipInfo, start: int) -> bytes:
    """zipfile would insist on a checksum, which is 0 after torch.serialization.set_crc32_options(False)."""
    file.seek(start)
    content = file.read(min(member.file_size, LARGEST_TEXT_FILE))
    if member.CRC not in (0, zlib.crc32(content)):
        raise ValueError(f"{member.filename} does not match its checksum")
    return content


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, Spans]:
    with zipfile.ZipFile(file) as archive:
        members, spans = {member.filename.partition("/")[2]: member for member in archive.infolist()}, {}
    if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
        raise _unsupported(path, "it was compressed after it was saved")
    for name, member in members.items():
        file.seek(member.header_offset + 26)  # the lengths of the two fields that follow a 30-byte local header
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[name.removeprefix("data/")] = start, member.file_size
    if "byteorder" in members and _small_member(file, members["byteorder"], spans["byteorder"][0]) != b"little":
        raise _unsupported(path, "it is big-endian")
    description = _small_member(file, members["data.pkl"], spans["data.pkl"][0])
    return _Unpickler(io.BytesIO(description), path).load(), spans


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, Spans]:
    """Before torch 1.6: five pickles, then each storage as its count of values and their bytes."""
    if _Unpickler(file, path).load() != LEGACY_MAGIC:
        raise ValueError("it does not start as such a file does")
    _version, system = _Unpickler(file, path).load(), _Unpickler(file, path).load()
    if not system["little_endian"]:
        raise _unsupported(path, "it is big-endian")
    unpickler, spans = _Unpickler(file, path), {}
    content = unpickler.load()
    for key in _Unpickler(file, path).load():
        size = struct.unpack("<Q", file.read(8))[0] * unpickler.item_bytes[key]
        spans[key] = file.tell(), size
        file.seek(size, io.SEEK_CUR)
    return content, spans


def _tensor(path: Path, name: str, view: _View, spans: Spans) -> Stored:
    (start, size), dtype = spans[view.storage], IN_TORCH[view.dtype]
    shape, strides, (offset,) = whole_numbers(view.shape), whole_numbers(view.strides), whole_numbers([view.offset])
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if start + size > path.stat().st_size or (all(shape) and (last + 1) * dtype.itemsize > size):
        raise ValueError(f"{name} ends past its data")
    steps = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1][::-1]
    is_packed = [stride for _, stride in steps] == np.cumprod([1, *(length for length, _ in steps)])[:-1].tolist()
    if not is_packed and len(shape) > 2:
        raise _unsupported(path, f"{name} is not contiguous")
    own_strides = None if is_packed else (strides[0], strides[-1])
    return Stored(str(name), path, dtype, shape, start + offset * dtype.itemsize, own_strides)


def read_pickle(path: Path) -> list[Stored]:
    with path.open("rb") as file:
        read = _read_zip if file.peek(2)[:2] == b"PK" else _read_legacy
        try:
            content, spans = read(file, path)
            if others := [name for name, value in content.items() if not isinstance(value, _View)]:
                raise Error(
                    f"{path} is not a state dict: {others[0]!r} is not a tensor. Save model.state_dict() alone."
                )
            return [_tensor(path, name, view, spans) for name, view in content.items()]
        except Error:
            raise
        except Exception as error:  # damaged bytes can make an unpickler raise anything
            raise Error(
                f"{path} is truncated, or is not a state dict from torch.save: {error}. {REMEDY_DAMAGED}"
            ) from None
