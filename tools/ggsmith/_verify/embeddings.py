"""Compares the engine's vectors or scores from a file with transformers' from its source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._binding.handles import PromptChoice
from .._convert.checkpoint.tensor import Array
from .._convert.encoder import Encoder
from .._convert.gguf.reader import GgufFile
from .._convert.quantize.recipe import CALIBRATED_KEY
from .._convert.source_model import Checkpoint
from .._errors import Error
from .._generate.session import Session
from .copies import context_for, exact_copy, is_small, rounded_copy
from .encoder_figures import PASSAGES, directions, figures_of, results_of
from .encoder_reference import EncoderReference
from .findings import Findings
from .logits import CALIBRATED_LIMIT, TOLERANCE
from .tensors import wanted_tensors


def _results(model: Session, encoder: Encoder, metadata: Mapping[str, Any]) -> list[Array]:
    """A file from another converter has no prompts and no activation, so it is given the source's."""
    prefix = f"{encoder.family.architecture}.ggsmith."
    is_foreign = f"{prefix}max_length" not in metadata
    prompt = PromptChoice(text=encoder.head.default_prompt if is_foreign and not encoder.templates else None)
    found = results_of(
        lambda texts, query: model.run_texts(texts, query, prompt, warns=False).values, PASSAGES, encoder.ranks
    )
    if not (is_foreign and encoder.ranks) or encoder.head.has_sigmoid == encoder.head.has_two_labels:
        return found
    with np.errstate(divide="ignore"):
        return [1 / (1 + np.exp(-each)) if encoder.head.has_sigmoid else np.log(each / (1 - each)) for each in found]


def _error(got: list[Array], want: list[Array]) -> float:
    """Of vectors, the mean distance between their directions. Of scores, the mean error over their range."""
    ours, theirs = np.concatenate(got), np.concatenate(want)
    if theirs.ndim == 1:
        return float(np.abs(ours - theirs).mean() / max(np.ptp(theirs), 1e-3 * np.abs(theirs).max(), 1e-30))
    return float(np.linalg.norm(directions(ours) - directions(theirs), axis=1).mean())


def check_results(
    model: Session, file: GgufFile, checkpoint: Checkpoint, threads: int, findings: Findings
) -> dict[str, Any] | None:
    """As with logits, a file that is off runs again with the source's exact values, and must then match."""
    encoder = checkpoint.encoder
    assert encoder
    try:
        got = _results(model, encoder, file.metadata)
    except Error as error:
        findings.add(f"the file cannot be run: {error}")
        return None
    want = results_of(EncoderReference(checkpoint, context_for(file)).results, PASSAGES, encoder.ranks)
    if not np.isfinite(np.concatenate(want)).all():
        raise Error(f"{checkpoint.source.location} gives results that are not finite. Use another checkpoint.")
    if got[0].shape != want[0].shape:
        findings.add(f"a vector has {got[0].shape[1]} values, and should have {want[0].shape[1]}")
        return None

    def error_of_copy(path: Path) -> float:
        with Session(path, context=context_for(file), threads=threads, device="CPU") as copy:
            return _error(_results(copy, encoder, file.metadata), want)

    own, wanted, kind = _error(got, want), wanted_tensors(file, checkpoint), "scores" if encoder.ranks else "vectors"
    if not findings.faults and own > TOLERANCE and not is_small(file, wanted):
        findings.notes.append(
            f"the {kind} are off by {own:.1%}; the model is too large to run again without quantizing"
        )
    elif not findings.faults and own > TOLERANCE:
        with exact_copy(file, wanted, threads) as path:
            if (off := error_of_copy(path)) > TOLERANCE:
                findings.add(f"the {kind} are off by {off:.1%}, which quantizing does not explain")
    if not findings.faults and file.metadata.get(CALIBRATED_KEY):  # whose tensors were allowed to be far off
        with rounded_copy(file, wanted, threads) as path:
            plain = error_of_copy(path)
        message = f"the file is calibrated, and its {kind} are off by {own:.1%} where plain rounding gives {plain:.1%}"
        findings.add(message, is_fault=own > max(CALIBRATED_LIMIT * plain, TOLERANCE))
    return figures_of(got, want)
