"""Fills a file that has been laid out. Slabs of rows stream through the quantizer, here or on a cluster."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..._binding import arrays, library
from ..._errors import Error, naming_files
from ..checkpoint.mxfp4 import Mxfp4
from ..checkpoint.tensor import BF16, F16, F32, SLAB_VALUES, Array, Tensor
from ..gguf.reader import Encoded
from ..gguf.writer import Layout, bytes_of
from ..output import whole_files

FLOAT_TYPES = {F32: Type.F32, F16: Type.F16, BF16: Type.BF16}
FLOAT_DTYPES = {type_: dtype for dtype, type_ in FLOAT_TYPES.items()}
UNSYNCED_BYTES = 32 << 20


class Feedback(NamedTuple):
    """For rows of one block."""

    shares: Array  # [column, column]: of the first one's error, which the second gets
    order: Array  # in which the columns are rounded, as bytes


def quantized(
    values: Array, type_: Type, importance: Array | None, origin: str, feedback: Feedback | None = None
) -> Array:
    """The bytes of rows of floats. `importance` has a value for each column. `feedback` rounds the values in place."""
    values, blocks = np.ascontiguousarray(values), np.empty(bytes_of(type_, values.size), np.uint8)
    try:
        if importance is None or feedback is None:
            arrays.quantize(FLOAT_TYPES[values.dtype], values, type_, blocks, importance)
        else:
            arrays.quantize_with_feedback(type_, values, blocks, importance, *feedback)
    except Error as error:
        raise Error(f"{origin} cannot be stored as {type_.name}: {error}") from None
    return blocks


@dataclass(frozen=True)
class Slab:
    tensor: Tensor
    type: Type
    first: int
    count: int
    importance: Array | None

    @naming_files()
    def encode(self) -> Array:
        tensor = self.tensor
        if isinstance(tensor, Encoded | Mxfp4) and tensor.type == self.type:
            return tensor.blocks(self.first, self.count)
        if isinstance(tensor, Encoded) and tensor.type in FLOAT_DTYPES:  # the quantizer widens them faster than numpy
            values = tensor.blocks(self.first, self.count).view(FLOAT_DTYPES[tensor.type]).reshape(self.count, -1)
        else:
            with np.errstate(all="ignore"):  # the quantizer refuses what is not finite
                values = tensor.read(self.first, self.count)
        return quantized(values, self.type, self.importance, tensor.origin)


@dataclass(frozen=True)
class Workers:
    submit: Callable[[Slab], "Future[Array]"]
    slab_values: int
    slabs_ahead: int
    bytes_ahead: float = math.inf  # of results. Floats would else take 16 MB for each thread, and wait for the disk


@contextmanager
def own_threads(threads: int | None) -> Iterator[Workers]:
    count = library.thread_count(threads)
    library.variant()
    with ThreadPoolExecutor(count) as pool:
        yield Workers(lambda slab: pool.submit(slab.encode), SLAB_VALUES, 4 * count, 24e6)


def _slabs(layout: Layout, importances: Mapping[str, Array], size: int) -> Iterator[tuple[int, Slab]]:
    """With each one's place in the file. None spans two experts' importances."""
    for placed in layout.tensors:
        tensor, by_expert = placed.tensor, importances.get(placed.name, [None])
        rows = tensor.rows // len(by_expert)
        step = tensor.rows if len(tensor.shape) == 1 else max(size // tensor.row_size, 1)
        for expert, importance in enumerate(by_expert):
            for first in range(expert * rows, (expert + 1) * rows, step):
                slab = Slab(tensor, placed.type, first, min(step, (expert + 1) * rows - first), importance)
                yield len(layout.header) + placed.offset + bytes_of(placed.type, first * tensor.row_size), slab


def samples_of(layout: Layout, importances: Mapping[str, Array], only_floats: bool) -> Iterator[tuple[int, bytes]]:
    """The bytes of each matrix's first row and of each vector, with their places in the file."""
    for placed in layout.tensors:
        if placed.type in FLOAT_TYPES.values() or not only_floats:
            offset, slab = next(_slabs(replace(layout, tensors=[placed]), importances, 1))
            yield offset, slab.encode().tobytes()


@contextmanager
def _syncing_writer(file: BinaryIO) -> Iterator[Callable[[int, Array], None]]:
    """Writes bytes at an offset. The disk takes them meanwhile, so that little is left for the file's last sync."""
    syncs: list[Future[None]] = []
    unsynced = 0
    with ThreadPoolExecutor(1) as syncer:

        def write(offset: int, content: Array) -> None:
            nonlocal unsynced
            file.seek(offset)
            unsynced += file.write(content.data)
            if unsynced >= UNSYNCED_BYTES and (not syncs or syncs[-1].done()):
                syncs.append(syncer.submit(os.fsync, file.fileno()))
                unsynced = 0

        yield write
    for sync in syncs:
        sync.result()  # the system reports a failed write only once


def fill(
    path: Path,
    layout: Layout,
    workers: Workers,
    importances: Mapping[str, Array] | None = None,
    advance: Callable[[int], None] = lambda weights: None,
) -> None:
    """Each slab goes to its final offset, so the bytes cannot depend on who encodes it."""
    slabs = _slabs(layout, importances or {}, workers.slab_values)
    pending: deque[tuple[int, Slab, Future[Array]]] = deque()
    with path.open("r+b") as file, _syncing_writer(file) as write:

        def write_oldest() -> None:
            offset, slab, future = pending.popleft()
            write(offset, future.result())
            advance(slab.count * slab.tensor.row_size)

        file.write(layout.header)
        for offset, slab in slabs:
            most = min(workers.slabs_ahead, workers.bytes_ahead / bytes_of(slab.type, workers.slab_values))
            while len(pending) >= most:
                write_oldest()
            pending.append((offset, slab, workers.submit(slab)))
        while pending:
            write_oldest()


def write_file(path: Path, layout: Layout, threads: int | None, force: bool = False) -> None:
    """One file, whole or not at all, on this machine's threads."""
    with whole_files({path: layout.size}, force) as (partial,), own_threads(threads) as workers:
        fill(partial, layout, workers)
