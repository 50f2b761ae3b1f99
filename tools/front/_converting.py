"""The converter's front. It is imported on use, because running a model needs none of it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._errors import naming_files
from ._prompts import projector_beside

DEFAULT_TYPE = "q4_k_m"


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str = DEFAULT_TYPE,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    mmproj: bool | None = None,
    mmproj_type: str | None = None,
    vision_tower: str | os.PathLike[str] | None = None,
    verify: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Converts a checkpoint's folder or a hub id to a GGUF file, and returns its path.

    `output` is a file, or a folder for `<model>-<type>.gguf`. An existing file is replaced only with `force`.
    `base` is the model that a LoRA adapter is merged into. With `verify`, a file that fails is not written.
    A vision model also gets `mmproj-<the file's name>`; `mmproj` true writes only that, and false leaves it out.
    `progress` is called with the number of weights done, and their total.
    """
    from ._convert import hub, pipeline

    with naming_files():
        request = pipeline.Request(output, type, force, base, None, mmproj, mmproj_type, vision_tower)
        conversion = pipeline.plan(hub.open_source(model, revision), request)
    pipeline.write(conversion, threads, progress, verify)
    return conversion.output


def verify(
    model: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | bool = True,
    vision_tower: str | os.PathLike[str] | None = None,
    logits: bool = True,
    threads: int | None = None,
) -> dict[str, Any]:
    """Compares a GGUF file with its source. The file is sound if the report's `faults` are empty.

    `mmproj` is a vision model's projector: a path, true for the one beside the file, or false for none.
    """
    from ._convert import checkpoint, hub
    from ._verify import report

    with naming_files():
        source = checkpoint.Checkpoint(hub.open_source(model, revision), base, vision_tower)
        beside = projector_beside(Path(file).absolute())
        projector = (
            (beside if mmproj and source.vision and beside.exists() else None)
            if isinstance(mmproj, bool)
            else Path(mmproj)
        )
        return report.compare(source, Path(file), projector, logits, threads)
