"""The converter's front. It is imported on use, because running a model needs none of it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._errors import naming_files

DEFAULT_TYPE = "q4_k_m"


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str = DEFAULT_TYPE,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    verify: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Converts a checkpoint's folder or a hub id to a GGUF file, and returns its path.

    `output` is a file, or a folder for `<model>-<type>.gguf`. An existing file is replaced only with `force`.
    `base` is the model that a LoRA adapter is merged into. With `verify`, a file that fails is not written.
    `progress` is called with the number of weights done, and their total.
    """
    from ._convert import hub, pipeline

    with naming_files():
        conversion = pipeline.plan(hub.open_source(model, revision), output, type, force, base)
    pipeline.write(conversion, threads, progress, verify)
    return conversion.output


def verify(
    model: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    logits: bool = True,
    threads: int | None = None,
) -> dict[str, Any]:
    """Compares a GGUF file with its source. The file is sound if the report's `faults` are empty."""
    from ._convert import checkpoint, hub
    from ._verify import report

    with naming_files():
        return report.compare(
            checkpoint.Checkpoint(hub.open_source(model, revision), base), Path(file), logits, threads
        )
