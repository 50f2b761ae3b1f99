"""The converter's front. It is imported on use, because running a model needs none of it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import naming_files
from .._names import projector_beside
from .arguments import listed

if TYPE_CHECKING:
    from .._convert.lora_file import LoraConversion

DEFAULT_TYPE = "q4_k_m"
COMPARED_CHUNKS = 16


def _counting_weights(progress: Callable[[int, int], None] | None) -> Callable[[str, int, int], None]:
    def report(stage: str, done: int, total: int) -> None:
        if progress and stage == "converting":
            progress(done, total)

    return report


def write_adapter(conversion: "LoraConversion", verify: bool, threads: int | None) -> dict[str, Any] | None:
    """Returns the report, if it verifies."""
    if verify:
        from .._verify.adapters import write_verified

        return write_verified(conversion, threads)
    conversion.write(threads)
    return None


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str | None = None,
    adapter: bool = False,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    mmproj: bool | None = None,
    mmproj_type: str | None = None,
    vision_tower: str | os.PathLike[str] | None = None,
    mtp: bool = True,
    like: str | None = None,
    verify: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    tensor_types: str | Sequence[str] = (),
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    size: str | int | None = None,
    split_max_size: str | int | None = None,
    scheduler: str | None = None,
) -> Path:
    """Converts a checkpoint's folder or a hub id to a GGUF file, and returns its path.

    `output` is a file, or a folder for `<model>-<type>.gguf`. An existing file is replaced only with `force`.
    `base` is the model that a LoRA adapter is merged into. With `verify`, a file that fails is not written.
    With `adapter`, a LoRA adapter is not merged, but gets a file of its own. `type` is then f16, and else q4_k_m.
    A vision model also gets `mmproj-<the file's name>`; `mmproj` true writes only that, and false leaves it out.
    `mtp` false leaves out a checkpoint's layers for multi-token prediction.
    `like` converts an unlisted model as that model type, and always verifies it.
    `progress` is called with the number of weights done, and their total.
    """
    from .._convert import lora_file, pipeline
    from .._convert.checkpoint import hub
    from .._convert.options import Options

    options = Options(
        tensor_types=listed(tensor_types),
        imatrix=imatrix,
        calibrate=calibrate,
        size=size,
        split_max_size=split_max_size,
        scheduler=scheduler,
    )
    if type is None:
        type = "auto" if adapter else DEFAULT_TYPE
    with naming_files():
        request = pipeline.Request(
            output, type, force, base, None, mmproj, mmproj_type, vision_tower, options, mtp, like
        )
        source = hub.open_source(model, revision)
    if adapter:
        lora = lora_file.plan(source, request)
        write_adapter(lora, verify, threads)
        return lora.output
    conversion = pipeline.plan(source, request)
    if verify or like:
        from .._verify.conversion import write_verified

        write_verified(conversion, threads, _counting_weights(progress))
    else:
        pipeline.write(conversion, threads, _counting_weights(progress))
    return conversion.output


def quantize(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str = DEFAULT_TYPE,
    *,
    allow_requantize: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    tensor_types: str | Sequence[str] = (),
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    size: str | int | None = None,
    split_max_size: str | int | None = None,
    scheduler: str | None = None,
) -> Path:
    """Gives a GGUF file another type, and returns the new file's path. The options are those of `convert`."""
    from .._convert import pipeline, requantizing
    from .._convert.options import Options

    options = Options(
        tensor_types=listed(tensor_types),
        imatrix=imatrix,
        calibrate=calibrate,
        size=size,
        split_max_size=split_max_size,
        scheduler=scheduler,
    )
    conversion = requantizing.plan(Path(file), output, type, options, force=force, allow_requantize=allow_requantize)
    pipeline.write(conversion, threads, _counting_weights(progress))
    return conversion.output


def imatrix(
    file: str | os.PathLike[str],
    text: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    chunks: int | None = None,
    context: int | None = None,
    force: bool = False,
    threads: int | None = None,
) -> Path:
    """Measures a GGUF file's importance matrix on a text file, and returns its path."""
    from .._convert.calibration.imatrix import write_imatrix

    return write_imatrix(Path(file), Path(text), output, chunks, context, force, threads, _counting_weights(None))


def compare(
    model: str | os.PathLike[str],
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    text: str | os.PathLike[str] | None = None,
    *,
    chunks: int = COMPARED_CHUNKS,
    context: int | None = None,
    revision: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Scores GGUF files on a text file against their source: a checkpoint, or another GGUF file."""
    from .._verify import comparison

    paths, given = list(map(Path, listed(files))), Path(text) if text else None
    with naming_files():
        return comparison.compare(model, paths, given, chunks, context, revision, threads, _counting_weights(None))


def _projector_to_check(file: Path, given: str | os.PathLike[str] | bool, has_tower: bool) -> Path | None:
    if not isinstance(given, bool):
        return Path(given)
    beside = projector_beside(file.absolute())
    return beside if given and has_tower and beside.exists() else None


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
    from .._convert import source_model
    from .._convert.checkpoint import hub
    from .._convert.gguf.reader import GgufFile
    from .._convert.like import like_in
    from .._convert.lora_source import LoraSource
    from .._verify import adapters, report

    with naming_files():
        folder, metadata = hub.open_source(model, revision), GgufFile(Path(file)).metadata
        if metadata.get("general.type") == "adapter":
            return adapters.compare(LoraSource(folder, base), Path(file), logits, threads)
        source = source_model.Checkpoint(folder, base, vision_tower, like_in(metadata))
        projector = _projector_to_check(Path(file), mmproj, has_tower=bool(source.vision))
        return report.compare(source, Path(file), projector, logits, threads)
