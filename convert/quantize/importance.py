"""Importance matrices: the mean square of each input of each matrix, in llama.cpp's files."""

import hashlib
import io
import logging
import struct
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import numpy as np
from gguf import GGMLQuantizationType as Type

from ..._errors import Error
from ..checkpoint.source import checked_path
from ..checkpoint.tensor import F32, Array, Tensor, computed
from ..gguf.reader import GgufFile
from ..gguf.writer import Layout, Metadata, entries_of, lay_out
from ..options import FilePath, Options
from .mixes import is_matrix, output_matrix

MODEL_KEY = "imatrix.ggsmith.model"
RECORD_PREFIX = "quantize.imatrix."  # of the keys in which llama-quantize notes what a model was measured on
CHUNKS_KEY = f"{RECORD_PREFIX}chunks_count"
# An expert that saw fewer is rounded plainly. Going by 16 tokens gives up to a tenth more error than that, and by one
# token up to three times as much.
TRUSTED_TOKENS = 128
SAMPLED_RUNS, RUN_ROWS = 4, 64
_REMEDY = "Make one for this model with `ggsmith imatrix`."


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of the first and the last norm, which quantizing leaves alone. F16, since they may have passed through that."""
    norms = (tensors[name] for name in ("blk.0.attn_norm.weight", "output_norm.weight") if name in tensors)
    return hashlib.sha256(b"".join(norm.floats().astype(np.float16).tobytes() for norm in norms)).hexdigest()[:16]


def relative(squares: Array) -> Array:
    """With a mean of 1 along each row. An input that the text never used still counts a little."""
    means = squares.mean(-1, keepdims=True, dtype=np.float64)
    return np.asarray(np.where(means > 0, squares / np.maximum(means, 1e-300), 1).clip(1e-6, 1e6), F32)


def guessed_from_columns(matrix: Tensor) -> Array:
    """Training leaves small weights where a layer's inputs are large. Of the powers of a column's mean size, the
    inverse fourth does best against measured importances. The limits keep a dead column from ruling its blocks."""
    step = max(matrix.rows // SAMPLED_RUNS, RUN_ROWS)
    with np.errstate(all="ignore"):  # the quantizer refuses what is not finite
        rows = [matrix.floats(first, min(RUN_ROWS, matrix.rows - first)) for first in range(0, matrix.rows, step)]
        sizes = np.abs(np.concatenate(rows)).mean(0, keepdims=True)
        return relative(np.square(np.square(np.nan_to_num(np.median(sizes) / sizes, nan=1).clip(0.5, 2.5))))


def guessed_from_gains(norm: Tensor) -> Array:
    """For the matrix after this norm. The gains' squares would give up too much of the other columns."""
    return relative(np.nan_to_num(np.abs(norm.floats()).reshape(1, -1)))


def imatrix_layout(sums: Mapping[str, tuple[Array, Array]], metadata: Metadata) -> Layout:
    """`sums` has each matrix's sums of squares, [experts, columns], and its counts of tokens, [experts, 1]."""
    tensors = {
        f"{name}.{suffix}": values
        for name in sorted(sums)
        for suffix, values in zip(("in_sum2", "counts"), sums[name], strict=True)
    }
    typed = [(name, computed(name, Path(), values), Type.F32) for name, values in tensors.items()]
    return lay_out(entries_of({"general.type": "imatrix"} | metadata), typed)


def recorded_name(path: FilePath) -> str:
    """Without the folders, of whichever system, since the file may be published."""
    return PureWindowsPath(path).name.encode(errors="replace").decode()


def record_of(file: FilePath, dataset: str, entries: int, chunks: int) -> Metadata:
    """As llama-quantize writes it, which leaves out what is not known."""
    keys: Metadata = {"file": recorded_name(file), "dataset": recorded_name(dataset)}
    keys |= {"entries_count": entries, "chunks_count": chunks if 0 < chunks < 2**31 else 0}
    return {RECORD_PREFIX + key: value for key, value in keys.items() if value}


def _read_older_format(path: Path) -> tuple[dict[str, Array], str, int]:
    """A count of entries, and for each its name, a count of calls, and its values. Each list follows its length.

    The count of chunks and the text's name may follow."""
    content = io.BytesIO(checked_path(path).read_bytes())

    def take(item_size: int) -> bytes:
        (count,) = struct.unpack("<I", content.read(4))
        return bytes(struct.unpack(f"{count * item_size}s", content.read(count * item_size))[0])

    try:
        found = {}
        for _ in range(struct.unpack("<I", content.read(4))[0]):
            name = take(1).decode()
            content.read(4)  # the count of calls
            found[name] = np.frombuffer(take(4), F32)
        chunks = int.from_bytes(content.read(4), "little")
        return found, content.read()[4:].decode(errors="replace"), chunks
    except (struct.error, UnicodeError):
        raise Error(f"{path} is not an importance matrix, or is cut short. {_REMEDY}") from None


def _read(path: Path, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Array], str, int]:
    """With the name of the text that was measured, and its count of chunks."""
    with path.open("rb") as opened:
        if opened.read(4) != b"GGUF":
            return _read_older_format(path)
    file = GgufFile(path)
    if file.metadata.get(MODEL_KEY) not in (None, fingerprint(tensors)):
        raise Error(
            f"{path} was made for another model, whose norms differ. {_REMEDY} "
            f"To use it anyway, take out its key {MODEL_KEY} with `ggsmith edit`."
        )
    found = {name.removesuffix(".in_sum2"): t.floats() for name, t in file.tensors.items() if name.endswith(".in_sum2")}
    for name, squares in found.items():
        counts = file.tensors.get(f"{name}.counts")
        if counts and counts.size == len(squares) and np.ptp(counts.floats()):  # equal ones may count calls instead
            found[name] = np.where(counts.floats().reshape(-1, 1) < TRUSTED_TOKENS, np.float32(1), squares)
    datasets, chunks = file.metadata.get("imatrix.datasets"), file.metadata.get("imatrix.chunk_count")
    dataset = str(datasets[0]) if datasets and isinstance(datasets, list) else ""
    return found, dataset, chunks if type(chunks) is int else 0


def _in_layout_of(tensors: Mapping[str, Tensor], found: Mapping[str, Array]) -> dict[str, Array]:
    """A file has the experts' gate and up fused or apart, and both have the same inputs either way."""
    fused, apart = "ffn_gate_up_exps.weight", ("ffn_gate_exps.weight", "ffn_up_exps.weight")
    renamed: dict[str, Array] = {}
    for name, squares in found.items():
        layer = name.rpartition("ffn_")[0]
        others = apart if name.endswith(fused) else [fused] if name.endswith(apart) else []
        renamed |= dict.fromkeys([layer + each for each in others if layer + each in tensors] or [name], squares)
    return renamed


def read_imatrix(path: Path, tensors: Mapping[str, Tensor], options: Options) -> tuple[dict[str, Array], Metadata]:
    """For each matrix that it covers, [experts, columns]. Also the keys that record its use."""
    stored, dataset, chunks = _read(path, tensors)
    if not (found := _in_layout_of(tensors, stored)):
        raise Error(f"{path} is not an importance matrix: it has no entries. {_REMEDY}")
    for name, squares in found.items():
        tensor = tensors.get(output_matrix(tensors) if name == "output.weight" else name)
        if not tensor:
            raise Error(f"{path} is another model's: it has {name}, which this one lacks. {_REMEDY}")
        rows_of_a_matrix = tensor.shape[-2] if len(tensor.shape) > 1 else tensor.size
        size = tensor.size // rows_of_a_matrix
        if squares.size != size:
            raise Error(f"{path} is another model's: it has {squares.size} values for {name}, not {size}. {_REMEDY}")
        if not (np.isfinite(squares).all() and squares.min() >= 0):
            raise Error(f"{path}: {name} has a value that is negative or not finite. {_REMEDY}")
    wanted = [
        name
        for name, tensor in tensors.items()
        if is_matrix(name, tensor.shape)
        if any(part in name for part in options.included or [""]) and not any(part in name for part in options.excluded)
    ]
    if lacking := [name for name in wanted if name not in found and name.startswith("blk.")]:
        logging.getLogger("ggsmith").warning(
            f"{path} has nothing for {', '.join(lacking)}, so they are quantized as without it."
        )
    used = {name: relative(found[name].reshape(-1, tensors[name].row_size)) for name in wanted if name in found}
    return used, record_of(path, dataset, len(used), chunks)
