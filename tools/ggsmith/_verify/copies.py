"""Temporary files that have a GGUF file's own keys, and other tensors."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from .._convert.checkpoint.tensor import Tensor
from .._convert.gguf.reader import Encoded, GgufFile, is_models_key
from .._convert.gguf.splits import Typed
from .._convert.gguf.writer import entry, lay_out
from .._convert.quantize.encoding import FLOAT_TYPES, write_file
from .._convert.quantize.mixes import FLOATS, QUANTIZED
from .._names import unsplit_name

CONTEXT = 256


def context_for(file: GgufFile) -> int:
    trained = file.metadata.get(f"{file.metadata['general.architecture']}.context_length")
    return min(CONTEXT, trained) if isinstance(trained, int) else CONTEXT


def _type_for(name: str, tensor: Tensor) -> Type:
    if len(tensor.shape) not in (2, 3) or not name.endswith(".weight"):
        return Type.F32
    return Type.F16 if isinstance(tensor, Encoded) else FLOAT_TYPES[tensor.dtype]


def _entries(file: GgufFile) -> dict[str, bytes]:
    return {key: each.encoded for key, each in file.entries().items() if is_models_key(key)}


def exact_copy(
    file: GgufFile, tensors: Mapping[str, Tensor], threads: int, layers: int | None = None
) -> AbstractContextManager[Path]:
    """The tensors are not quantized. With `layers`, a text model is cut to that depth."""
    entries = _entries(file)
    if layers:
        depth_key = f"{file.metadata['general.architecture']}.block_count"
        entries[depth_key] = entry(depth_key, layers)
        tensors = {
            name: t for name, t in tensors.items() if not name.startswith("blk.") or int(name.split(".")[1]) < layers
        }
    return _copy(file, entries, [(name, tensor, _type_for(name, tensor)) for name, tensor in tensors.items()], threads)


def rounded_copy(file: GgufFile, tensors: Mapping[str, Tensor], threads: int) -> AbstractContextManager[Path]:
    """The tensors get the file's types, with no calibration."""
    typed = [(name, tensor, file.tensors[name].type) for name, tensor in tensors.items()]
    return _copy(file, _entries(file), typed, threads)


@contextmanager
def _copy(file: GgufFile, entries: Mapping[str, bytes], tensors: list[Typed], threads: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ggsmith-") as folder:
        path = Path(folder, unsplit_name(file.path.name))
        write_file(path, lay_out(list(entries.values()), tensors), threads)
        yield path


def runnable(file: GgufFile, threads: int) -> AbstractContextManager[Path]:
    """A file with types that the engine lacks runs as a decoded copy."""
    runs = all(tensor.type in FLOATS + QUANTIZED for tensor in file.tensors.values())
    return nullcontext(file.path) if runs else exact_copy(file, file.tensors, threads)
