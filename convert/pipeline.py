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
from .._prompts import projector_beside
from .checkpoint import Checkpoint
from .mixes import MIXES, Mix, check_type_name
from .output import check_output, whole_files
from .source import Folder
from .tokens.listing import with_model_name
from .vision.projector import PROJECTOR_TYPES, type_of
from .weights.tensor import BF16, F16, F32, Tensor
from .writer import Layout, Metadata, Placed, bytes_of, entries_of, lay_out

FLOAT_TYPES = {F32: Type.F32, F16: Type.F16, BF16: Type.BF16}

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Request:
    output: str | os.PathLike[str] | None
    type: str
    force: bool = False
    base: str | os.PathLike[str] | None = None
    name: str | None = None
    mmproj: bool | None = None  # true for the projector alone, and false for the text model alone
    mmproj_type: str | None = None
    vision_tower: str | os.PathLike[str] | None = None


@dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint
    text: Path | None
    projector: Path | None
    layouts: dict[Path, Layout]  # the text model's first
    force: bool

    @property
    def output(self) -> Path:
        return next(iter(self.layouts))


def _output_path(given: str | os.PathLike[str] | None, model_name: str, type_name: str) -> Path:
    """A folder gets the default name. The placeholders are convert_hf_to_gguf.py's."""
    text = os.fspath(given or "./")
    if text.endswith(os.sep) or Path(text).is_dir():
        return Path(text, f"{model_name}-{type_name}.gguf")
    name = Path(text).name.replace("{}", type_name)
    for placeholder in ("ftype", "outtype"):
        name = name.replace(f"{{{placeholder}}}", type_name).replace(f"{{{placeholder.upper()}}}", type_name.upper())
    return Path(text).with_name(name)


def _general_keys(checkpoint: Checkpoint, kind: str, mix: Mix) -> Metadata:
    keys: Metadata = {"general.type": kind, "general.file_type": int(mix.file_type)}
    keys["general.quantization_version"] = GGML_QUANT_VERSION
    with naming_files():
        return keys | (checkpoint.vision.pair_key(checkpoint.weights) if checkpoint.vision else {})


def _text_layout(checkpoint: Checkpoint, mix: Mix, name: str | None) -> Layout:
    decoder, tensors = checkpoint.decoder, checkpoint.tensors
    metadata = decoder.metadata | _general_keys(checkpoint, "model", mix) | checkpoint.vocabulary.metadata
    entries = entries_of(with_model_name(metadata, name) if name else metadata)
    return lay_out(
        entries, ((name, tensor, mix.type_of(name, tensors, decoder.sizes)) for name, tensor in tensors.items())
    )


def _projector_layout(checkpoint: Checkpoint, mix: Mix) -> Layout:
    tensors = checkpoint.projector_tensors
    entries = entries_of(checkpoint.projector.metadata | _general_keys(checkpoint, "mmproj", mix))
    return lay_out(entries, ((name, tensor, type_of(name, tensor, mix.usual)) for name, tensor in tensors.items()))


def _projector_type(request: Request, type_name: str) -> str:
    if request.mmproj_type is None:
        return type_name if type_name in PROJECTOR_TYPES else "f16"
    if request.mmproj_type.lower() not in PROJECTOR_TYPES:
        raise Error(f"{request.mmproj_type!r} is not a projector's type. Use one of: {', '.join(PROJECTOR_TYPES)}.")
    return request.mmproj_type.lower()


@naming_files()
def plan(source: Folder, request: Request) -> Conversion:
    """Finds every fault that shows without reading the weights' values, and what it can before they are downloaded."""
    type_name, force = check_type_name(request.type), request.force
    projector_type = _projector_type(request, type_name)
    if type_name != "auto" and not request.mmproj:
        check_output(_output_path(request.output, source.name, type_name), force)
    checkpoint = Checkpoint(source, request.base, request.vision_tower)
    if has_projector := bool(checkpoint.vision) if request.mmproj is None else request.mmproj:
        _ = checkpoint.projector
    if type_name == "auto":
        type_name = "bf16" if checkpoint.tensors["token_embd.weight"].dtype == BF16 else "f16"
    path = _output_path(request.output, source.name, projector_type if request.mmproj else type_name)
    text, projector, layouts = None if request.mmproj else path, None, {}
    if text:
        layouts[text] = _text_layout(checkpoint, MIXES[type_name], request.name)
    if has_projector:
        projector = path if request.mmproj and "mmproj" in path.name else projector_beside(path)
        layouts[projector] = _projector_layout(checkpoint, MIXES[projector_type])
    for each in layouts:
        check_output(each, force, checkpoint.files_used)
    return Conversion(checkpoint, text, projector, layouts, force)


def encode(tensor: Tensor, type_: Type, first: int, count: int) -> NDArray[np.uint8]:
    with naming_files(), np.errstate(all="ignore"):  # the quantizer refuses what is not finite
        values = np.ascontiguousarray(tensor.read(first, count))
    encoded = np.empty(bytes_of(type_, values.size), np.uint8)
    if not _native.library().gs_quantize(FLOAT_TYPES[tensor.dtype], values.ctypes, values.size, type_, encoded.ctypes):
        raise Error(f"{tensor.origin} cannot be stored as {type_.name}: {_native.last_error()}")
    return encoded


def fill(
    file: BinaryIO, layout: Layout, threads: int | None = None, advance: Callable[[int], None] | None = None
) -> None:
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
            done += (weights := pending.popleft().result())
            if advance:
                advance(weights)
    file.flush()


def write(
    conversion: Conversion, threads: int | None = None, progress: Progress | None = None, verify: bool = False
) -> dict[str, Any] | None:
    """With `verify`, gives the report, and files that fail never get their names."""
    layouts, report = conversion.layouts, None
    if verify:
        from .._verify.report import check_ready, compare

        if not conversion.text:
            raise Error("a projector is verified along with its text model. Leave out --mmproj or --verify.")
        check_ready(conversion.checkpoint)
    total, done = sum(placed.tensor.size for layout in layouts.values() for placed in layout.tensors), 0

    def advance(weights: int) -> None:
        nonlocal done
        done += weights
        if progress:
            progress(done, total)

    with whole_files({path: layout.size for path, layout in layouts.items()}, conversion.force) as files:
        for file, layout in zip(files, layouts.values(), strict=True):
            fill(file, layout, threads, advance)
        if verify:
            projector = Path(files[1].name) if conversion.projector else None
            report = compare(conversion.checkpoint, Path(files[0].name), projector, threads=threads)
        if report and report["faults"]:
            raise Error(f"{conversion.output} was not written, since it fails verification: {report['faults'][0]}.")
    return report
