"""Scores the files of an embedder or a reranker against their source, on the lines of a text."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from .._binding.handles import RERANKS, PromptChoice
from .._convert.checkpoint.tensor import Array
from .._convert.gguf.reader import GgufFile
from .._convert.options import Progress
from .._convert.source_model import Checkpoint
from .._convert.texts import lines_of
from .._errors import Error
from .._generate.session import Session
from .encoder_figures import PASSAGES, figures_of, results_of

LINES_IN_A_CHUNK = 16


def _sources_results(checkpoint: Checkpoint, passages: Sequence[str], ranks: bool, limit: int, threads: int) -> Any:
    if not checkpoint.encoder or checkpoint.encoder.ranks != ranks:
        raise Error(f"{checkpoint.source.location} is another kind of model than the files. Give their own source.")
    from .._convert.calibration.stages import torch_threads
    from .encoder_reference import EncoderReference

    with torch_threads(threads):
        return results_of(EncoderReference(checkpoint, limit).results, passages, ranks)


def compare_encoders(
    checkpoint: Checkpoint | None,
    models: Sequence[Session],
    files: Sequence[GgufFile],
    text: Path | None,
    most_chunks: int,
    threads: int,
    progress: Progress,
) -> dict[str, Any]:
    """Without a checkpoint, the source is one more model after those of the files."""
    passages = list(islice(lines_of(text), most_chunks * LINES_IN_A_CHUNK)) if text else PASSAGES
    if len(passages) < 2:
        raise Error(f"{text} has fewer than two lines of text. Give a longer one, with a passage on each line.")
    ranks, limit = models[0].handle.purpose == RERANKS, min(model.context.length for model in models)

    def results(model: Session) -> list[Array]:
        return results_of(
            lambda texts, query: model.run_texts(texts, query, PromptChoice(), warns=False).values, passages, ranks
        )

    want = _sources_results(checkpoint, passages, ranks, limit, threads) if checkpoint else results(models[-1])
    rows = []
    for model, file in zip(models, files, strict=False):
        if (got := results(model))[0].shape != want[0].shape:
            raise Error(f"{file.path} has vectors of another length than its source. Compare files of one model.")
        size = sum(path.stat().st_size for path in file.paths)
        rows.append({"file": str(file.path), "bytes": size, **figures_of(got, want)})
        progress("comparing", len(rows), len(files))
    return {"texts": len(passages), "files": rows}
