"""Several types of one model, under the names that publishers use. A run goes on with the files that are missing."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._errors import Error, naming_files
from .._names import projector_beside
from . import pipeline
from .checkpoint.source import Folder
from .checkpoint.tensor import Array
from .general_keys import Description
from .gguf.reader import GgufFile
from .gguf.writer import Layout
from .options import MOST_USUAL_CHUNKS, FilePath, Options, byte_count
from .output import output_path
from .pipeline import Conversion, Request
from .quantize.encoding import samples_of
from .quantize.importance import CHUNKS_KEY
from .quantize.mixes import FLOATS, MIXES, check_type_name
from .quantize.recipe import Recipe
from .source_model import Checkpoint


@dataclass(frozen=True)
class FileSet:
    name: str  # the model's, as in its files' names
    conversions: list[Conversion]  # one for each type
    missing: list[Conversion]  # what is left to write. The first has the projector, if that is missing
    projector: Path | None  # which all types share
    inputs: set[Path]
    opened: tuple[Checkpoint, Description]

    @property
    def folder(self) -> Path:
        return self.conversions[0].output.parent

    @property
    def files(self) -> list[Path]:
        """With every part of a split file, and the projector."""
        texts = [path for each in self.conversions for path in each.layouts if path != self.projector]
        return texts + ([self.projector] if self.projector else [])


def _pattern(given: FilePath | None, name: str, is_single: bool) -> Path | str:
    """What is not a GGUF file's name is a folder's."""
    text = os.fspath(given or ".")
    has_placeholder = output_path(text, "", "a") != output_path(text, "", "b")
    if has_placeholder or (is_single and text.endswith(".gguf")):
        return text
    if text.endswith(".gguf") and not Path(text).is_dir():
        raise Error(f"{text} can name only one file. For several types, give a folder, or a name with {{FTYPE}} in it.")
    if os.path.lexists(text) and not Path(text).is_dir():
        raise Error(f"{text} exists and is not a folder. Choose another output.")
    return f"{text}{os.sep}" if is_single else Path(text, f"{name}-{{FTYPE}}.gguf")


def _options_for(type_name: str, options: Options) -> Options:
    """Floats in a set are not rounded, so nothing measures them."""
    is_quantized = type_name in MIXES and MIXES[type_name].usual not in FLOATS
    return (
        options
        if is_quantized
        else replace(options, imatrix=None, calibrate=None, parse_special=False, tensor_types=())
    )


def _holds(path: Path, layout: Layout, importances: Mapping[str, Array], is_calibrated: bool) -> bool:
    """A fine-tune that was trained further has the same header, so each tensor's first row is made again."""
    samples = samples_of(layout, importances, only_floats=is_calibrated)
    with path.open("rb") as file:
        return (
            path.stat().st_size == layout.size
            and file.read(len(layout.header)) == layout.header
            and all(os.pread(file.fileno(), len(wanted), offset) == wanted for offset, wanted in samples)
        )


def _take_measurements(text: Recipe, file: GgufFile) -> None:
    """What only running the model tells, from a file that may have been made so."""
    options, count = text.options, file.metadata.get(CHUNKS_KEY)
    if options.calibrate and type(count) is int and 0 < count <= (options.chunks or MOST_USUAL_CHUNKS):
        text.record_chunks(count)
    if (
        options.size
        and file.tensors.keys() == text.types.keys()
        and file.path.stat().st_size <= byte_count(options.size)
    ):
        types = {name: file.tensors[name].type for name in text.choices()}
        if all(types[name] in choices for name, choices in text.choices().items()):
            text.take_types(types)


def _is_written(conversion: Conversion) -> bool:
    """Refuses a file that another command wrote. Calibrated weights are too dear to make again, so such a file must
    be newer than its inputs instead."""
    first, text, options = conversion.output, conversion.text, conversion.options
    if not any(map(Path.exists, conversion.layouts)):
        return False
    is_whole, is_calibrated = all(map(Path.exists, conversion.layouts)), bool(text and options.calibrate)
    if is_whole and text and (is_calibrated or options.size):
        _take_measurements(text, GgufFile(first))
        conversion.lay_out()
        is_whole = first.stat().st_mtime >= max(path.stat().st_mtime for path in conversion.inputs)
    importances = text.importances() if text and not is_calibrated else {}
    if not (is_whole and all(_holds(*each, importances, is_calibrated) for each in conversion.layouts.items())):
        raise Error(
            f"{first} exists, and is not what this command would write. "
            "Delete it, pass --force to write all files again, or choose another output."
        )
    return True


@naming_files()
def plan(source: Folder, request: Request, types: Sequence[str]) -> FileSet:
    """The checkpoint is opened once, and every type is checked before the first is written. One type keeps its name."""
    types = list(dict.fromkeys(map(check_type_name, types)))
    is_single = len(types) == 1
    if request.mmproj:
        raise Error("--mmproj writes one projector and no set of files. Leave it out; a set has its projector.")
    if request.options.size is not None and not is_single:
        raise Error("--size chooses one file's types itself. Leave it out, or give one --type.")
    name = re.sub(r"[^\w.+-]+", "-", request.name or source.name).strip("-.") or "model"
    shared = replace(request, output=_pattern(request.output, name, is_single), force=True)
    if not is_single:
        projector_type = request.mmproj_type or "f16"
        projector_output = projector_beside(output_path(shared.output, "", projector_type.lower()))
        shared = replace(shared, mmproj_type=projector_type, projector_output=projector_output)
    opened, planned = pipeline.open_model(source, request), dict[Path, Conversion]()
    for type_name in types:
        options = request.options if is_single else _options_for(type_name, request.options)
        own = replace(shared, type=type_name, options=options, mmproj=False if planned else request.mmproj)
        conversion = pipeline.plan(source, own, opened)
        planned.setdefault(conversion.output, conversion)  # `auto` may be a type that is listed too
    conversions = list(planned.values())
    projector = replace(conversions[0], text=None) if conversions[0].projector else None
    if projector:
        conversions[0] = replace(conversions[0], projector={}, projector_warnings=())
    missing = [each for each in conversions if request.force or not _is_written(each)]
    if projector and (request.force or not _is_written(projector)):
        if missing:  # so that it is verified before it gets its name
            missing[0].projector, missing[0].projector_warnings = projector.projector, projector.projector_warnings
            missing[0].lay_out()
        missing = missing or [projector]
    for conversion in missing:
        conversion.force = request.force
    inputs = {path for each in conversions for path in each.inputs}
    return FileSet(name, conversions, missing, projector.output if projector else None, inputs, opened)
