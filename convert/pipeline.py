"""A conversion: first everything is checked and placed, then slabs of rows stream through the quantizer."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from .. import _native
from .._errors import Error, naming_files
from .checkpoint import read_tensors
from .config import Config
from .mixes import MIXES, ModelTraits, check_type_name
from .output import check_output, whole_file
from .source import Folder, read_json
from .text.decoder import Decoder
from .vocabulary import describe_vocabulary
from .writer import Layout, Metadata, Placed, bytes_of, lay_out

SLAB_VALUES = 1 << 20  # a few megabytes for each thread, and a few milliseconds of work

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Conversion:
    output: Path
    layout: Layout
    force: bool


def _output_path(given: str | os.PathLike[str] | None, model_name: str, type_name: str) -> Path:
    """A folder gets the default name. The placeholders are convert_hf_to_gguf.py's."""
    text = os.fspath(given or "./")
    if text.endswith(os.sep) or Path(text).is_dir():
        return Path(text, f"{model_name}-{type_name}.gguf")
    name = Path(text).name
    for placeholder in ("ftype", "outtype"):
        name = name.replace(f"{{{placeholder}}}", type_name).replace(f"{{{placeholder.upper()}}}", type_name.upper())
    return Path(text).with_name(name)


@naming_files()
def plan(source: Folder, output: str | os.PathLike[str] | None, type_name: str, force: bool) -> Conversion:
    """Finds every fault that shows without reading the weights' values."""
    type_name = check_type_name(type_name)
    if type_name != "auto":  # refuse before any download
        check_output(_output_path(output, source.name, type_name), force)
    config_path = source.require("config.json", "Give a whole checkpoint, as save_pretrained writes it.")
    decoder = Decoder(Config(config_path, read_json(config_path)))
    vocabulary = describe_vocabulary(source, decoder.config, decoder.vocab_size)
    tensors = decoder.tensors(read_tensors(source))

    if type_name == "auto":
        type_name = "bf16" if max(tensors, key=lambda tensor: tensor.size).source_type == Type.BF16 else "f16"
    path, mix = _output_path(output, source.name, type_name), MIXES[type_name]
    check_output(path, force, source.files_used)
    is_tied = all(tensor.name != "output.weight" for tensor in tensors)
    traits = ModelTraits(decoder.layers, is_tied, has_grouped_heads=decoder.kv_heads < decoder.heads)
    general: Metadata = {
        "general.type": "model",
        "general.file_type": mix.file_type,
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    typed = [(tensor, mix.type_of(tensor, traits)) for tensor in tensors]
    return Conversion(path, lay_out(decoder.metadata | general | vocabulary, typed), force)


def _slabs(layout: Layout) -> Iterator[tuple[Placed, int, int]]:
    for placed in layout.tensors:
        size, granule = placed.tensor.size, placed.tensor.granule
        step = max(SLAB_VALUES // granule, 1) * granule
        yield from ((placed, first, min(step, size - first)) for first in range(0, size, step))


def _encode(placed: Placed, first: int, count: int) -> NDArray[np.uint8]:
    with naming_files():
        values = placed.tensor.read(first, count)
    encoded = np.empty(bytes_of(placed.type, count), np.uint8)
    if not _native.library().gs_quantize(placed.tensor.source_type, values.ctypes, count, placed.type, encoded.ctypes):
        raise Error(f"{placed.tensor.origin} cannot be stored as {placed.type.name}: {_native.last_error()}")
    return encoded


def write(conversion: Conversion, threads: int | None = None, progress: Progress | None = None) -> None:
    """Slabs are encoded in parallel, and each goes to its final offset: the bytes cannot depend on the threads."""
    layout, threads = conversion.layout, _native.thread_count(threads)
    _native.checked(_native.library().gs_variant())
    total, done, lock = sum(placed.tensor.size for placed in layout.tensors), 0, threading.Lock()

    def store(placed: Placed, first: int, count: int) -> int:
        encoded = _encode(placed, first, count)
        with lock:
            file.seek(len(layout.header) + placed.offset + bytes_of(placed.type, first))
            file.write(encoded.data)
        return count

    with whole_file(conversion.output, layout.size, conversion.force) as file, ThreadPoolExecutor(threads) as pool:
        file.write(layout.header)
        slabs = _slabs(layout)
        pending: deque[Future[int]] = deque()
        while done < total:
            pending.extend(pool.submit(store, *slab) for slab in islice(slabs, 4 * threads - len(pending)))
            done += pending.popleft().result()
            if progress:
                progress(done, total)
