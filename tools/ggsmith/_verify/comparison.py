"""Scores files against their source on a text: the second half of each chunk, as llama-perplexity does."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._binding.handles import GENERATES
from .._binding.library import thread_count
from .._convert.checkpoint.hub import open_source
from .._convert.checkpoint.tensor import Array
from .._convert.gguf.reader import GgufFile
from .._convert.like import like_in
from .._convert.options import FilePath, Progress
from .._convert.source_model import Checkpoint
from .._convert.texts import chunk_length, first_chunks
from .._errors import Error, check_installed, whole
from .._generate.scores import log_softmax
from .._generate.session import Session
from .encoder_comparison import compare_encoders
from .probes import PROSE
from .report import check_ready
from .runs import own_logits

ROWS_AT_ONCE = 64  # of logits, while they are scored


def _scored_rows(ids: list[int]) -> int:
    """The last logits of a chunk without its last token predict its second half, but the first token."""
    return len(ids) - 1 - len(ids) // 2


def _files_logits(model: Session, file: GgufFile, ids: list[int]) -> Array:
    return own_logits(model, file, ids[:-1], _scored_rows(ids))


def _scores(logits: Array, sources_logits: Array, ids: list[int]) -> Array:
    """[divergence, surprise, agreement][token]"""
    parts = []
    for first in range(0, len(logits), ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        got, want, following = log_softmax(logits[rows]), log_softmax(sources_logits[rows]), ids[-len(logits) :][rows]
        divergences = (np.exp(want) * (want - got)).sum(-1)
        parts.append([divergences, -got[range(len(got)), following], got.argmax(-1) == want.argmax(-1)])
    return np.hstack(parts, dtype=np.float64)


@contextmanager
def _opened(file: GgufFile, length: int | None, threads: int) -> Iterator[Session]:
    with (
        Session(file.path) as plain,
        Session(file.path, context=chunk_length(plain, length), threads=threads) as model,
    ):
        yield model


def _checkpoint_with(
    file: GgufFile, tokens: list[str], source: FilePath | Checkpoint, revision: str | None
) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    check_installed("comparing with a checkpoint", "torch", "verify")
    checkpoint = Checkpoint(open_source(source, revision), like=like_in(file.metadata))
    check_ready()
    known = checkpoint.vocabulary.metadata["tokenizer.ggml.tokens"]
    assert isinstance(known, list)
    differences = sum(a != b for a, b in zip(known, tokens, strict=False))  # some are allowed, since padding differs
    if len(known) < len(tokens) or differences > len(tokens) // 10:
        raise Error(f"{source} has other tokens than the files. Give the checkpoint that they were made from.")
    return checkpoint


def _checkpoints_logits(checkpoint: Checkpoint, tokens: list[str], chunks: list[list[int]]) -> Iterator[Array]:
    from .reference import Reference

    reference = Reference(checkpoint, with_tower=False)
    found = reference.last_logits_of_each(chunks, _scored_rows(chunks[0]) + 1)
    return (logits[:-1, : len(tokens)] for logits in found)


def compare(
    source: FilePath | Checkpoint,
    paths: Sequence[Path],
    text: Path | None,
    most_chunks: int,
    length: int | None,
    revision: str | None,
    threads: int | None,
    progress: Progress,
) -> dict[str, Any]:
    whole("the number of chunks", most_chunks, 1)
    whole("the chunks' length", length or 4, 4)
    own = [GgufFile.joined(Path(source))] if not isinstance(source, Checkpoint) and Path(source).is_file() else []
    files, threads = [GgufFile.joined(path) for path in paths], thread_count(threads)
    if not files:
        raise Error("there are no files to compare. Give one or more.")
    tokens = files[0].metadata.get("tokenizer.ggml.tokens", [])
    if other := next((file for file in files + own if file.metadata.get("tokenizer.ggml.tokens") != tokens), None):
        raise Error(f"{other.path} has other tokens than {files[0].path}. Compare files of one model.")
    with ExitStack() as stack:
        models = [stack.enter_context(_opened(file, length, threads)) for file in files + own]
        if models[0].handle.purpose != GENERATES:
            encoder = None if own else _checkpoint_with(files[0], tokens, source, revision)
            return compare_encoders(encoder, models, files, text, most_chunks, threads, progress)
        length = min(model.context.length for model in models)
        chunks = (
            first_chunks(models[0], text, length, length, most_chunks) if text else [models[0].tokenize(PROSE)[:length]]
        )
        if own:
            wanted: Iterator[Array] = (_files_logits(models[-1], own[0], ids) for ids in chunks)
        else:
            checkpoint = _checkpoint_with(files[0], tokens, source, revision)
            from .._convert.calibration.stages import torch_threads

            stack.enter_context(torch_threads(threads))
            wanted = _checkpoints_logits(checkpoint, tokens, chunks)
        scores = []  # [chunk][the source, then each file][divergence, surprise, agreement][token]
        for ids, want in zip(chunks, wanted, strict=True):
            found = (_files_logits(model, file, ids) for model, file in zip(models, files, strict=False))
            scores.append([_scores(got, want, ids) for got in itertools.chain([want], found)])
            progress("comparing", len(scores), len(chunks))
    (_, surprise, _), *means = np.mean(np.array(scores, np.float64), (0, 3)).tolist()
    return {
        "tokens": len(chunks) * _scored_rows(chunks[0]),
        "perplexity": math.exp(surprise),
        "files": [
            {
                "file": str(file.path),
                "bytes": sum(path.stat().st_size for path in file.paths),
                "kl_divergence": max(divergence, 0.0),
                "perplexity": math.exp(surprise),
                "top_token_agreement": agreement,
            }
            for file, (divergence, surprise, agreement) in zip(files, means, strict=True)
        ],
    }
