"""The texts that embedders and rerankers are compared on, and the figures for their vectors and scores."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._convert.checkpoint.tensor import Array
from .probes import PROSE

DOCUMENTS_FOR_A_QUERY = 8
WORDS_OF_A_QUERY = 6

PASSAGES = (
    "The tide comes in twice a day, and the fishing boats leave with it.",
    "At high water the harbour is deep enough for the ferry.",
    "Knead the dough for ten minutes, then let it rise in a warm place.",
    "Bread needs flour, water, salt and time.",
    "def distance(a, b):\n    return abs(a - b)",
    "Le train de 8 h 15 arrive à Brest; 北极星, ветер.",
    "Salt",
    PROSE,
)

Runner = Callable[[Sequence[str], str | None], Array]  # from texts, and a query if it scores them


def results_of(run: Runner, passages: Sequence[str], ranks: bool) -> list[Array]:
    """One array of vectors, or the scores of each group of passages against the start of its first."""
    if not ranks:
        return [run(passages, None)]
    groups = (passages[at : at + DOCUMENTS_FOR_A_QUERY] for at in range(0, len(passages), DOCUMENTS_FOR_A_QUERY))
    return [run(group, " ".join(group[0].split()[:WORDS_OF_A_QUERY])) for group in groups]


def directions(vectors: Array) -> Array:
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30))


def _nearest_neighbours(units: Array) -> Array:
    similarities = units @ units.T
    np.fill_diagonal(similarities, -np.inf)
    return np.asarray(similarities.argmax(1))


def _vector_figures(got: Array, want: Array) -> dict[str, Any]:
    got, want = directions(got), directions(want)
    distances = np.square(got - want).sum(1) / 2  # 1 - cosine, without its cancellation
    return {
        "texts": len(got),
        "cosine_distance": float(distances.mean()),
        "lowest_cosine": float(1 - distances.max()),
        "neighbour_agreement": float(np.mean(_nearest_neighbours(got) == _nearest_neighbours(want))),
    }


def _score_figures(got: list[Array], want: list[Array]) -> dict[str, Any]:
    errors = np.abs(np.concatenate(got) - np.concatenate(want))
    agreements = [
        np.sign(ours[a] - ours[b]) == np.sign(theirs[a] - theirs[b])
        for ours, theirs in zip(got, want, strict=True)
        for a, b in itertools.combinations(range(len(ours)), 2)
    ]
    return {
        "texts": len(errors),
        "score_error": float(errors.mean()),
        "largest_error": float(errors.max()),
        "order_agreement": float(np.mean(agreements or [True])),
    }


def figures_of(got: list[Array], want: list[Array]) -> dict[str, Any]:
    """Of two answers of `results_of`."""
    return _score_figures(got, want) if want[0].ndim == 1 else _vector_figures(got[0], want[0])
