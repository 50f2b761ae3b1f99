"""Compares the engine's logits from a file with transformers' from its source."""

import bisect
from typing import Any

import numpy as np

from .._convert.checkpoint.tensor import Array, Weights
from .._convert.gguf.reader import GgufFile
from .._convert.quantize.recipe import CALIBRATED_KEY
from .._convert.source_model import Checkpoint
from .._errors import Error
from .._generate.scores import log_softmax
from .._generate.session import Session
from .copies import first_layers, rounded_copy
from .findings import Findings
from .reference import Reference
from .runs import exact_logits, logits_of_copy, own_logits
from .tensors import wanted_tensors

# For a position's largest error over its largest logit, averaged: one near tie in a router may flip a position.
TOLERANCE = 0.01
CALIBRATED_LIMIT = 2  # times plain rounding's KL divergence, which on a short text is itself uncertain


def relative_errors(got: Array, want: Array) -> Array:
    want = want[:, : got.shape[1]]
    return np.asarray(np.abs(got - want).max(-1) / np.maximum(np.abs(want).max(-1), 1e-30))


def figures_of(got: Array, want: Array) -> dict[str, Any]:
    want = want[:, : got.shape[1]]
    rows = (
        (log_softmax(a.astype(np.float64)), log_softmax(b.astype(np.float64))) for a, b in zip(got, want, strict=True)
    )
    divergences = [np.exp(b) @ (b - a) for a, b in rows]
    return {
        "positions": len(got),
        "largest_error": float(np.abs(got - want).max()),
        "largest_relative_error": float(relative_errors(got, want).max()),
        "kl_divergence": max(float(np.mean(divergences)), 0.0),
        "top_token_agreement": float(np.mean(got.argmax(-1) == want.argmax(-1))),
    }


def check_logits(
    model: Session,
    file: GgufFile,
    checkpoint: Checkpoint,
    reference: Reference,
    ids: list[int],
    threads: int,
    findings: Findings,
) -> dict[str, Any] | None:
    """How far quantizing moves logits depends on the model, so no bound holds for all. Instead a file that is off runs
    again with the source's exact values, which its tensors were compared with. It must then match."""
    try:
        got = own_logits(model, file, ids, len(ids))
    except Error as error:
        findings.add(f"the file cannot be run: {error}")
        return None
    want = reference.logits(ids)
    if not np.isfinite(want).all():
        raise Error(f"{checkpoint.source.location} gives logits that are not finite. Use another checkpoint.")
    if got.shape[1] > want.shape[1]:  # the embedding's shape is a fault already
        return None

    wanted = wanted_tensors(file, checkpoint)

    def error_if_exact(tensors: Weights, judged_by: Array) -> float:
        return float(relative_errors(exact_logits(model, file, tensors, ids, threads), judged_by).mean())

    def differs_within(layers: int) -> bool:
        return error_if_exact(first_layers(wanted, layers), reference.logits(ids, layers)) > TOLERANCE

    is_suspect = not findings.faults and relative_errors(got, want).mean() > TOLERANCE
    off = error_if_exact(wanted, want) if is_suspect else 0
    if off > TOLERANCE:
        layer = bisect.bisect(range(1, checkpoint.decoder.sizes.layers), False, key=differs_within)
        findings.add(
            f"the logits are off by {off:.1%}, which quantizing does not explain; layer {layer} is the first to differ"
        )
    figures = figures_of(got, want)
    if not findings.faults and file.metadata.get(CALIBRATED_KEY):  # whose tensors were allowed to be far off
        with rounded_copy(file, wanted, threads) as path:
            rounded = logits_of_copy(path, file, ids, threads)
        own, plain = figures["kl_divergence"], figures_of(rounded, want)["kl_divergence"]
        message = f"the file is calibrated, with a KL divergence of {own:.3g} where plain rounding gives {plain:.3g}"
        findings.add(message, is_fault=own > CALIBRATED_LIMIT * plain)
    return figures
