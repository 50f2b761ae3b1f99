"""A conversion: first everything is checked and placed, then slabs of rows stream through the quantizer."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_VERSION
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from .. import _native
from .._errors import Error, naming_files
from .checkpoint import Checkpoint
from .mixes import MIXES, check_type_name
from .output import check_output, whole_file
from .source import Folder
from .tokens.listing import with_model_name
from .weights.tensor import BF16, F16, F32, Tensor
from .writer import Layout, Metadata, Placed, bytes_of, entries_of, lay_out

FLOAT_TYPES = {F32: Type.F32, F16: Type.F16, BF16: Type.BF16}

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint
    output: Path
    layout: Layout
    force: bool


def _output_path(given: str | os.PathLike[str] | None, model_name: str, type_name: str) -> Path:
    """A folder gets the default name. The placeholders are convert_hf_to_gguf.py's."""
    text = os.fspath(given or "./")
    if text.endswith(os.sep) or Path(text).is_dir():
        return Path(text, f"{model_name}-{type_name}.gguf")
    name = Path(text).name.replace("{}", type_name)
    for placeholder in ("ftype", "outtype"):
        name = name.replace(f"{{{placeholder}}}", type_name).replace(f"{{{placeholder.upper()}}}", type_name.upper())
    return Path(text).with_name(name)


@naming_files()
def plan(
    source: Folder,
    output: str | os.PathLike[str] | None,
    type_name: str,
    force: bool,
    base: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> Conversion:
    """Finds every fault that shows without reading the weights' values."""
    type_name = check_type_name(type_name)
    if type_name != "auto":  # refuse before any download
        check_output(_output_path(output, source.name, type_name), force)
    checkpoint = Checkpoint(source, base)
    decoder, tensors = checkpoint.decoder, checkpoint.tensors
    if type_name == "auto":
        type_name = "bf16" if tensors["token_embd.weight"].dtype == BF16 else "f16"
    path, mix = _output_path(output, source.name, type_name), MIXES[type_name]
    check_output(path, force, checkpoint.files_used)
    general: Metadata = {
        "general.type": "model",
        "general.file_type": int(mix.file_type),
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    metadata = decoder.metadata | general | checkpoint.vocabulary.metadata
    entries = entries_of(with_model_name(metadata, name) if name else metadata)
    typed = ((name, tensor, mix.type_of(name, tensors, decoder.sizes)) for name, tensor in tensors.items())
    return Conversion(checkpoint, path, lay_out(entries, typed), force)


def encode(tensor: Tensor, type_: Type, first: int, count: int) -> NDArray[np.uint8]:
    with naming_files(), np.errstate(all="ignore"):  # the quantizer refuses what is not finite
        values = np.ascontiguousarray(tensor.read(first, count))
    encoded = np.empty(bytes_of(type_, values.size), np.uint8)
    if not _native.library().gs_quantize(FLOAT_TYPES[tensor.dtype], values.ctypes, values.size, type_, encoded.ctypes):
        raise Error(f"{tensor.origin} cannot be stored as {type_.name}: {_native.last_error()}")
    return encoded


def fill(file: BinaryIO, layout: Layout, threads: int | None = None, progress: Progress | None = None) -> None:
    """Slabs are encoded in parallel, and each goes to its final offset: the bytes cannot depend on the threads."""
    threads = _native.thread_count(threads)
    _native.checked(_native.library().gs_variant())
    total, done, lock = sum(placed.tensor.size for placed in layout.tensors), 0, threading.Lock()

    def store(placed: Placed, first: int, count: int) -> int:
        encoded, row_size = encode(placed.tensor, placed.type, first, count), placed.tensor.row_size
        with lock:
            file.seek(len(layout.header) + placed.offset + bytes_of(placed.type, first * row_size))
            file.write(encoded.data)
        return count * row_size

    file.write(layout.header)
    slabs = ((placed, *slab) for placed in layout.tensors for slab in placed.tensor.slabs())
    pending: deque[Future[int]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while done < total:
            pending.extend(pool.submit(store, *slab) for slab in islice(slabs, 4 * threads - len(pending)))
            done += pending.popleft().result()
            if progress:
                progress(done, total)
    file.flush()


def write(
    conversion: Conversion, threads: int | None = None, progress: Progress | None = None, verify: bool = False
) -> dict[str, Any] | None:
    """With `verify`, gives the report, and a file that fails never gets its name."""
    if verify:
        from .._verify.report import check_ready, compare

        check_ready(conversion.checkpoint)
    with whole_file(conversion.output, conversion.layout.size, conversion.force) as file:
        fill(file, conversion.layout, threads, progress)
        report = compare(conversion.checkpoint, Path(file.name), threads=threads) if verify else None
        if report and report["faults"]:
            raise Error(f"{conversion.output} was not written, since it fails verification: {report['faults'][0]}.")
    return report
