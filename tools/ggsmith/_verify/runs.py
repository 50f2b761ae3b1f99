"""Runs a file on a text, with its own tensors or with others, at any size."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .._convert.checkpoint.tensor import Array, Tensor
from .._convert.gguf.reader import GgufFile
from .._generate.context import Piece
from .._generate.session import Session
from .copies import context_for, exact_copy, is_small

LARGEST_CACHED_FILE = 8 * 10**9  # bytes; a larger one may not stay in memory from one batch to the next


def own_logits(model: Session, file: GgufFile, ids: list[int], rows: int) -> Array:
    """Of the last `rows` ids. `eval` takes small batches so that Ctrl-C is seen, and each reads all the weights."""
    model.reset()
    if sum(path.stat().st_size for path in file.paths) <= LARGEST_CACHED_FILE:
        return model.eval(ids, wanted=rows)
    logits = np.empty((rows, model.vocab_size), np.float32)
    model.context.append([Piece(0, ids, rows)], logits)
    return logits


def logits_of_copy(path: Path, file: GgufFile, ids: list[int], threads: int) -> Array:
    with Session(path, context=context_for(file), threads=threads, device="CPU") as model:
        return own_logits(model, file, ids, len(ids))


def exact_logits(model: Session, file: GgufFile, tensors: Mapping[str, Tensor], ids: list[int], threads: int) -> Array:
    """With the file's keys and these tensors. The engine needs them in a file, so a large model runs in torch."""
    if not is_small(file, tensors):
        from .lazy_network import LazyNetwork

        return LazyNetwork(file.path, model, tensors).logits_of(ids)
    with exact_copy(file, tensors, threads) as path:
        return logits_of_copy(path, file, ids, threads)
