"""Compares an adapter's file with PEFT's folder: each product of A and B, and then the logits on an exact base."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .._binding.library import thread_count
from .._convert import lora_file, pipeline
from .._convert.checkpoint.factored import Factored
from .._convert.checkpoint.files import MODEL_FILES
from .._convert.checkpoint.source import Folder
from .._convert.checkpoint.tensor import Array
from .._convert.gguf.reader import Encoded, GgufFile
from .._convert.lora_source import EMBEDDING, LoraSource
from .._convert.options import Options
from .._convert.quantize.encoding import write_file
from .._convert.source_model import Checkpoint
from .._errors import Error, naming_files
from .._generate.session import Session
from .copies import CONTEXT, LARGEST_FLOAT_COPY
from .findings import Findings
from .probes import PROSE
from .report import check_ready
from .tensors import steps_of

ROW_LIMIT = 8  # times a row's expected error. One of rank 1 has a single rounding, and a model has millions of rows


class _WithoutAdapter(Folder):
    """A base's folder may hold the adapter too."""

    def __init__(self, whole: Folder) -> None:
        super().__init__(whole.location)
        self._whole = whole

    def _locate(self, name: str) -> Path | None:
        return self._whole.find(name) if name != "adapter_config.json" else None

    def has(self, name: str) -> bool:
        return name != "adapter_config.json" and self._whole.has(name)


def _with_variances(stored: Encoded, index: int) -> Array:
    """Of a stack's matrix: [its values, the variance that rounding gives each][row][column]."""
    values = stored.floats(index * stored.shape[-2], stored.shape[-2]).astype(np.float64)
    steps = steps_of(values, stored.type)
    return np.stack([values, np.repeat(steps, values.shape[1] // steps.shape[1], axis=1) ** 2 / 12])


def _row_squares(left: Array, right: Array) -> Array:
    """Of each row of their product, which is never formed."""
    return np.asarray(((left @ (right @ right.T)) * left).sum(1))


def _row_errors(name: str, a: Encoded, b: Encoded, update: Factored, alpha: float) -> Array:
    """[found, expected, of the update itself][row], as sums of squares. Any factors of the same product pass."""
    parts, scale = [], alpha / b.row_size if alpha else 1
    for index, matrix in enumerate(update.matrices):
        own_a, own_b = _with_variances(a, index), _with_variances(b, index)
        sides = (own_a, own_b.swapaxes(1, 2)) if name == EMBEDDING else (own_b, own_a)
        (left, left_variances), (right, right_variances) = sides
        wanted_left, wanted_right = (each.floats().astype(np.float64) for each in matrix.factors(max(matrix.rank, 1)))
        found = _row_squares(np.hstack([scale * left, -wanted_left]), np.vstack([right, wanted_right]))
        expected = left_variances @ (right**2).sum(1) + left**2 @ right_variances.sum(1)
        parts.append([np.abs(found), scale**2 * expected, _row_squares(wanted_left, wanted_right)])
    return np.hstack(parts)


def _fits(name: str, a: Encoded, b: Encoded, update: Factored) -> bool:
    *stack, rows, columns = update.shape
    rank = b.row_size
    shapes = ((rows, rank), (columns, rank)) if name == EMBEDDING else ((*stack, rank, columns), (*stack, rows, rank))
    return rank > 0 and (a.shape, b.shape) == shapes


def _check_pairs(file: GgufFile, source: LoraSource, alpha: float, findings: Findings) -> dict[str, Any]:
    largest = dict[str, float]()
    for name, update in source.updates.items():
        a, b = (file.tensors.get(f"{name}.lora_{side}") for side in "ab")
        if not a or not b or not _fits(name, a, b, update):
            found = f"has the shapes {list(a.shape)} and {list(b.shape)}" if a and b else "is missing"
            findings.add(f"the pair for {name} {found}; the source adapts it as {list(update.shape)}")
            continue
        with np.errstate(all="ignore"):
            errors, expected, squares = _row_errors(name, a, b, update, alpha)
        if not np.isfinite(errors).all():
            findings.add(f"the pair for {name} has a value that is not finite")
            continue
        share = float(np.sqrt(errors.sum() / max(squares.sum(), 1e-300)))
        largest[a.type.name] = max(largest.get(a.type.name, 0), share)
        if len(rows := np.flatnonzero(errors > ROW_LIMIT**2 * expected)):
            findings.add(f"the pair for {name} is off by {share:.2%}, in {len(rows)} of its rows, from row {rows[0]}")
    wanted = {f"{name}.lora_{side}" for name in source.updates for side in "ab"}
    findings.faults += [f"the tensor {name} is not in the source" for name in file.tensors if name not in wanted]
    return {"count": len(wanted), "largest_errors": largest}


def _why_no_logits(source: LoraSource) -> str | None:
    if not any(map(source.base.has, MODEL_FILES)):
        return f"{source.base.location} has no weights"
    is_large = 4 * sum(tensor.size for tensor in source.base_tensors.values()) > LARGEST_FLOAT_COPY
    return "the base is too large for an exact copy" if is_large else None


def _check_logits(path: Path, source: LoraSource, folder: Path, threads: int, findings: Findings) -> Any:
    """If the file is off, one in F32 must match, as in logits.py."""
    from .._convert.calibration.stages import torch_threads
    from .logits import TOLERANCE, figures_of, relative_errors
    from .reference import Reference

    base, exact = folder / "base.gguf", folder / "adapter.gguf"
    request = pipeline.Request(base, "f32", mmproj=False, options=Options(pure=True), mtp=False)
    pipeline.write(pipeline.plan(_WithoutAdapter(source.base), request), threads)

    def run(adapter: Path) -> tuple[list[int], Array]:
        length = min(CONTEXT, source.decoder.sizes.context)
        with Session(base, lora=[(adapter, 1)], context=length, threads=threads, device="CPU") as model:
            ids = model.tokenize(PROSE)[:length]
            return ids, model.eval(ids)

    try:
        ids, got = run(path)
    except Error as error:
        findings.add(f"the file cannot be run: {error}")
        return None
    with torch_threads(threads):
        want = Reference(Checkpoint(source.source, source.given_base), with_tower=False).logits(ids)
    if not findings.faults and relative_errors(got, want).mean() > TOLERANCE:
        write_file(exact, lora_file.layout_of(source, "f32", {}), threads)
        if (off := relative_errors(run(exact)[1], want).mean()) > TOLERANCE:
            findings.add(f"the logits are off by {off:.1%}, which rounding does not explain")
    findings.notes.append("the engine ran the file on the base in F32, and transformers ran the merged weights")
    return figures_of(got, want)


def compare(source: LoraSource, path: Path, logits: bool = True, threads: int | None = None) -> dict[str, Any]:
    """The report has the fields of a model's."""
    file, findings = GgufFile(path), Findings()
    figures: dict[str, Any] = dict.fromkeys(("tensors", "texts", "templates", "logits", "projector_tensors", "images"))
    source.decoder.accept_architecture(file.metadata.get("general.architecture"))
    architecture = source.decoder.family.architecture
    layers = {f"{architecture}.block_count": source.decoder.sizes.layers}  # which only our converter writes
    for key, wanted in ({"general.architecture": architecture, "adapter.type": "lora"} | layers).items():
        if (found := (layers | file.metadata).get(key)) != wanted:
            findings.add(f"the key {key} is {found}, and should be {wanted}")
    if type(alpha := file.metadata.get(lora_file.ALPHA_KEY, 0)) not in (int, float):
        findings.add(f"the key {lora_file.ALPHA_KEY} is {alpha!r:.80}, and should be a number")
    if not findings.faults:
        figures["tensors"] = _check_pairs(file, source, alpha, findings)
        if logits and (reason := _why_no_logits(source)):
            findings.notes.append(f"{reason}, so no logits were compared")
        elif logits:
            check_ready()
            with tempfile.TemporaryDirectory(prefix="ggsmith-") as folder:
                figures["logits"] = _check_logits(path, source, Path(folder), thread_count(threads), findings)
    return {"faults": findings.faults, "notes": findings.notes, **figures}


@naming_files()
def write_verified(conversion: lora_file.LoraConversion, threads: int | None) -> dict[str, Any]:
    """Returns the report."""
    report: dict[str, Any] = {}

    def check(path: Path) -> None:
        report.update(compare(conversion.source, path, threads=threads))
        if report["faults"]:
            raise Error(f"{conversion.output} was not written, since it fails verification: {report['faults'][0]}.")

    conversion.write(threads, check)
    return report
