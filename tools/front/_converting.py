"""The converter's front. It is imported on use, because running a model needs none of it."""

import os
from collections.abc import Callable
from pathlib import Path

DEFAULT_TYPE = "q4_k_m"


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str = DEFAULT_TYPE,
    force: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Converts a checkpoint's folder or a hub id to a GGUF file, and returns its path.

    `output` is a file, or a folder for `<model>-<type>.gguf`. An existing file is replaced only with `force`.
    `progress` is called with the number of weights done, and their total.
    """
    from ._convert import pipeline, source

    conversion = pipeline.plan(source.open_source(model), output, type, force)
    pipeline.write(conversion, threads, progress)
    return conversion.output
