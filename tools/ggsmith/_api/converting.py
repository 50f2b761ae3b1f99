"""The converter's front. It is imported on use, because running a model needs none of it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._convert.options import COMPARED_CHUNKS, Options
from .._errors import Error, naming_files
from .._names import find_projector
from .arguments import listed

if TYPE_CHECKING:
    from .._convert.checkpoint.source import Folder
    from .._convert.lora_file import LoraConversion
    from .._convert.pipeline import Conversion, Request
    from .._convert.sets import FileSet
    from .._publish.extras import Extras

DEFAULT_TYPE = "q4_k_m"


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


def _options(arguments: dict[str, Any]) -> Options:
    """From a function's own arguments."""
    return Options.among(arguments | {"tensor_types": listed(arguments["tensor_types"])})


def names_in(given: str | Sequence[str]) -> list[str]:
    """Of a list, or of a text with commas."""
    return [name.strip() for each in listed(given) for name in str(each).split(",")]


def plan_set(
    source: "Folder",
    request: "Request",
    types: list[str],
    extras: list[str],
    test_text: str | os.PathLike[str] | None,
    is_adapter: bool,
) -> tuple["FileSet", "Extras"]:
    from .._convert import sets
    from .._publish.extras import Extras

    if is_adapter:
        raise Error("--adapter writes one file, with nothing beside it. Give one --type, and no --extras.")
    wanted = Extras.named(extras, Path(test_text) if test_text else None)
    files = sets.plan(source, request, types)
    wanted.check(files)
    return files, wanted


def _dry_run(*conversions: "Conversion | LoraConversion") -> list[dict[str, Any]]:
    for conversion in conversions:
        conversion.log_warnings()
    return [{"file": path, **layout.described()} for each in conversions for path, layout in each.layouts.items()]


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    type: str | Sequence[str] | None = None,
    adapter: bool = False,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    mmproj: bool | None = None,
    mmproj_type: str | None = None,
    vision_tower: str | os.PathLike[str] | None = None,
    mtp: bool = True,
    like: str | None = None,
    model_name: str | None = None,
    metadata: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    extras: str | Sequence[str] = (),
    test_text: str | os.PathLike[str] | None = None,
    verify: bool = False,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    tensor_types: str | Sequence[str] = (),
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    chunks: int | None = None,
    parse_special: bool = False,
    size: str | int | None = None,
    split_max_size: str | int | None = None,
    split_max_tensors: int | None = None,
    no_tensor_first_split: bool = False,
    scheduler: str | None = None,
) -> Any:
    """Converts a checkpoint's folder or a hub id to a GGUF file, and returns its path.

    `output` is a file, or a folder for `<model>-<type>.gguf`. An existing file is replaced only with `force`.
    `base` is the model that a LoRA adapter is merged into. With `verify`, a file that fails is not written.
    With `adapter`, a LoRA adapter is not merged, but gets a file of its own. `type` is then f16, and else q4_k_m.
    A vision model also gets `mmproj-<the file's name>`; `mmproj` true writes only that, and false leaves it out.
    `mtp` false leaves out a checkpoint's layers for multi-token prediction.
    `like` converts an unlisted model as that model type, and always verifies it.
    `progress` is called with the number of weights done, and their total.
    `metadata` has general.* keys, as a dict or in a JSON file.
    A list of types, or a text with commas, writes a set into the folder `output`, and returns a list of paths.
    `extras` go beside the files: any of card, checksums, reports and modelfile, or all.
    `dry_run` writes nothing, and returns a dict for each file, with its `file`, `bytes` and `tensors`.
    """
    from .._convert import lora_file, pipeline
    from .._convert.checkpoint import hub

    options, report = _options(locals()), _counting_weights(progress)
    if type is None:
        type = "auto" if adapter else DEFAULT_TYPE
    if not (types := names_in(type)):
        raise Error("the list of types is empty. Give one or more, such as q4_k_m.")
    is_list = not isinstance(type, str) or len(types) > 1
    request = pipeline.Request(
        output,
        types[0],
        force,
        base,
        model_name,
        mmproj,
        mmproj_type,
        vision_tower,
        options,
        mtp,
        like,
        metadata,
        dry_run,
    )
    with naming_files():
        source = hub.open_source(model, revision)
        if is_list or extras or test_text:
            from .._publish.writing import write_set

            files, wanted = plan_set(source, request, types, names_in(extras), test_text, adapter)
            if dry_run:
                return _dry_run(*files.missing)
            reports = write_set(files, verify or wanted.has_reports, threads, lambda _: nullcontext(report))
            wanted.write(files, reports, force, threads, report)
            return [each.output for each in files.conversions] if is_list else files.conversions[0].output
    conversion = lora_file.plan(source, request) if adapter else pipeline.plan(source, request)
    if dry_run:
        return _dry_run(conversion)
    if isinstance(conversion, lora_file.LoraConversion):
        write_adapter(conversion, verify, threads)
    elif verify or like:
        from .._verify.conversion import write_verified

        write_verified(conversion, threads, report)
    else:
        pipeline.write(conversion, threads, report)
    return conversion.output


def quantize(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str = DEFAULT_TYPE,
    *,
    allow_requantize: bool = False,
    pure: bool = False,
    leave_output_tensor: bool = False,
    keep_split: bool = False,
    include_weights: str | Sequence[str] = (),
    exclude_weights: str | Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    tensor_types: str | Sequence[str] = (),
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    chunks: int | None = None,
    parse_special: bool = False,
    size: str | int | None = None,
    split_max_size: str | int | None = None,
    split_max_tensors: int | None = None,
    no_tensor_first_split: bool = False,
    scheduler: str | None = None,
) -> Any:
    """Gives a GGUF file another type, and returns the new file's path. The options are those of `convert`."""
    from .._convert import pipeline, requantizing

    options = _options(locals() | {"included": listed(include_weights), "excluded": listed(exclude_weights)})
    conversion = requantizing.plan(
        Path(file),
        output,
        type,
        options,
        force=force,
        allow_requantize=allow_requantize,
        leave_output_tensor=leave_output_tensor,
        keep_split=keep_split,
    )
    if dry_run:
        return _dry_run(conversion)
    pipeline.write(conversion, threads, _counting_weights(progress))
    return conversion.output


def edit(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    metadata: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    remove: str | Sequence[str] = (),
    chat_template: str | os.PathLike[str] | None = None,
    in_place: bool = False,
    force: bool = False,
) -> Path:
    """Copies a GGUF file with other keys, or with `in_place` replaces it. Returns the new file's path.

    `metadata` has keys and values, as a dict or in a JSON file. `chat_template` is a Jinja file.
    """
    from .._convert.gguf import edit

    if in_place == (output is not None):
        raise Error(f"{file} needs one place for its changes. Give either an output, or in_place=True.")
    with naming_files():
        template = Path(chat_template) if chat_template else None
        return edit.edit(Path(file), output, (), listed(remove), template, force, metadata)


def imatrix(
    file: str | os.PathLike[str],
    text: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    chunks: int | None = None,
    context: int | None = None,
    parse_special: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> Path:
    """Measures a GGUF file's importance matrix on a text file, and returns its path."""
    from .._convert.calibration.imatrix import write_imatrix

    return write_imatrix(
        Path(file), Path(text), output, chunks, context, force, threads, _counting_weights(None), parse_special
    )


def compare(
    model: str | os.PathLike[str],
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    text: str | os.PathLike[str] | None = None,
    *,
    chunks: int = COMPARED_CHUNKS,
    context: int | None = None,
    revision: str | None = None,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
    threads: int | None = None,
) -> dict[str, Any]:
    """Scores GGUF files on a text file against their source: a checkpoint, or another GGUF file."""
    from .._publish import plots
    from .._verify import comparison

    paths, given = list(map(Path, listed(files))), Path(text) if text else None
    with naming_files():
        if plot:
            plots.check_picture(Path(plot), force, filter(None, [*paths, given]))
        report = comparison.compare(model, paths, given, chunks, context, revision, threads, _counting_weights(None))
        if plot:
            plots.write_picture(Path(plot), report["files"], Path(model).name, force)
    return report


def _projector_to_check(file: Path, given: str | os.PathLike[str] | bool, has_tower: bool) -> Path | None:
    if not isinstance(given, bool):
        return Path(given)
    return find_projector(file) if given and has_tower else None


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
