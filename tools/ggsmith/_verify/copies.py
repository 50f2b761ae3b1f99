"""Temporary files that have a GGUF file's own keys, and other tensors."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from .._convert.checkpoint.tensor import F32, Array, Tensor, Weights, computed
from .._convert.gguf.reader import Encoded, GgufFile, is_models_key
from .._convert.gguf.splits import Typed
from .._convert.gguf.writer import bytes_of, lay_out
from .._convert.quantize.encoding import FLOAT_TYPES, write_file
from .._names import unsplit_name

CONTEXT = 256
LARGEST_FLOAT_COPY = 4 * 10**9  # bytes; a larger model is never copied whole without quantizing


def context_for(file: GgufFile) -> int:
    trained = file.metadata.get(f"{file.metadata['general.architecture']}.context_length")
    return min(CONTEXT, trained) if isinstance(trained, int) else CONTEXT


@dataclass(frozen=True)
class _Zeros(Tensor):
    """Every type stores these as zero bytes, so they are left as a hole in the file."""

    def read(self, first: int, count: int) -> Array:
        return np.zeros((count, self.row_size), F32)


def first_layers(tensors: Mapping[str, Tensor], layers: int) -> Weights:
    """The later layers pass their input on unchanged. They remain, since other keys and tensors depend on the depth."""

    def idle(tensor: Tensor) -> Tensor:
        if tensor.size == 1:  # a scale of the layer's whole output
            return computed(tensor.name, tensor.path, np.ones(tensor.shape))
        return _Zeros(tensor.name, tensor.path, F32, tensor.shape)

    return {
        name: idle(tensor) if name.startswith("blk.") and int(name.split(".")[1]) >= layers else tensor
        for name, tensor in tensors.items()
    }


def _exact_type(stored: Encoded, tensor: Tensor) -> Type:
    if isinstance(tensor, _Zeros):
        return stored.type
    if stored.type == Type.F32 or len(tensor.shape) not in (2, 3) or not stored.name.endswith(".weight"):
        return Type.F32
    return Type.F16 if isinstance(tensor, Encoded) else FLOAT_TYPES[tensor.dtype]


def _exactly_typed(file: GgufFile, tensors: Mapping[str, Tensor]) -> list[Typed]:
    return [(name, tensor, _exact_type(file.tensors[name], tensor)) for name, tensor in tensors.items()]


def is_small(file: GgufFile, tensors: Mapping[str, Tensor]) -> bool:
    """Whether its exact copy is."""
    return sum(bytes_of(type_, t.size) for _, t, type_ in _exactly_typed(file, tensors)) <= LARGEST_FLOAT_COPY


def exact_copy(file: GgufFile, tensors: Mapping[str, Tensor], threads: int) -> AbstractContextManager[Path]:
    """The tensors are not quantized."""
    return _copy(file, _exactly_typed(file, tensors), threads)


def rounded_copy(file: GgufFile, tensors: Mapping[str, Tensor], threads: int) -> AbstractContextManager[Path]:
    """The tensors get the file's types, with no calibration."""
    return _copy(file, [(name, t, file.tensors[name].type) for name, t in tensors.items()], threads)


@contextmanager
def _copy(file: GgufFile, tensors: list[Typed], threads: int) -> Iterator[Path]:
    layout = lay_out([each.encoded for key, each in file.entries().items() if is_models_key(key)], tensors)
    layout = replace(layout, tensors=[placed for placed in layout.tensors if not isinstance(placed.tensor, _Zeros)])
    with tempfile.TemporaryDirectory(prefix="ggsmith-") as folder:
        path = Path(folder, unsplit_name(file.path.name))
        write_file(path, layout, threads)
        yield path
