"""A conversion: first everything is checked and placed, and then the files are filled."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gguf import GGML_QUANT_VERSION
from gguf import GGMLQuantizationType as Type

from .._errors import Error, naming_files
from .._names import projector_beside
from .checkpoint.source import Folder
from .checkpoint.tensor import BF16
from .general_keys import Description
from .gguf.key_files import GivenKeys, path_of
from .gguf.writer import Layout, Metadata, entries_of, entry, lay_out
from .like import LIKE_KEY
from .mtp import MtpLayers, mtp_layers
from .options import FilePath, Options, Progress
from .output import check_output, output_path, remove_other_splits, whole_files
from .quantize.cluster import cluster_workers
from .quantize.encoding import fill, own_threads
from .quantize.mixes import MIXES, Mix, check_type_name
from .quantize.recipe import Improver, Recipe, fallback_warnings
from .source_model import Checkpoint
from .towers.common.projector import PROJECTOR_TYPES, type_of


@dataclass(frozen=True)
class Request:
    output: FilePath | None
    type: str
    force: bool = False
    base: FilePath | None = None
    name: str | None = None
    mmproj: bool | None = None  # true for the projector alone, and false for the text model alone
    mmproj_type: str | None = None
    vision_tower: FilePath | None = None
    options: Options = field(default_factory=Options)
    mtp: bool = True  # whether to keep the layers for multi-token prediction
    like: str | None = None  # the model type to convert it as. Such a file must be verified
    metadata: GivenKeys | None = None
    dry_run: bool = False  # a hub model's weights are then not downloaded
    projector_output: Path | None = None  # in place of the name beside the text model's


@dataclass(eq=False)
class Conversion:
    checkpoint: Checkpoint | None  # None from a GGUF file
    text: Recipe | None
    projector: dict[Path, Layout]  # one or none
    options: Options
    inputs: set[Path]
    force: bool
    projector_warnings: Sequence[str] = ()
    improve: Improver | None = None  # one that a set of files shares

    def __post_init__(self) -> None:
        self.inputs |= {Path(path) for path in (self.options.imatrix, self.options.calibrate) if path}
        self.lay_out()

    def lay_out(self) -> None:
        self.layouts = (self.text.layouts() if self.text else {}) | self.projector
        for path in self.layouts:
            check_output(path, self.force, self.inputs)

    def log_warnings(self) -> None:
        """They are about the files as they are written, so a conversion that fails has none."""
        for warning in (*(self.text.warnings if self.text else ()), *self.projector_warnings):
            logging.getLogger("ggsmith").warning(warning)

    @property
    def output(self) -> Path:
        return next(iter(self.layouts))


def _output_path(given: FilePath | None, model_name: str, type_name: str) -> Path:
    return output_path(given, f"{model_name}-{type_name}.gguf", type_name)


def _general_keys(checkpoint: Checkpoint, kind: str, mix: Mix) -> Metadata:
    keys: Metadata = {"general.type": kind, "general.file_type": int(mix.file_type)}
    keys["general.quantization_version"] = GGML_QUANT_VERSION
    return keys | (checkpoint.vision.pair_key(checkpoint.weights) if checkpoint.vision else {})


def _general_first(entries: dict[str, bytes]) -> dict[str, bytes]:
    """A viewer that reads only a file's start then finds them."""
    return dict(sorted(entries.items(), key=lambda item: not item[0].startswith("general.")))


def _text_recipe(checkpoint: Checkpoint, description: Description, path: Path, mix: Mix, request: Request) -> Recipe:
    metadata = checkpoint.decoder.metadata_with(checkpoint.weights)
    metadata |= _general_keys(checkpoint, "model", mix) | checkpoint.vocabulary.metadata
    mtp = mtp_layers(checkpoint.decoder, checkpoint.weights) if request.mtp else MtpLayers()
    metadata |= mtp.metadata | ({LIKE_KEY: request.like} if request.like else {})
    entries = {key: entry(key, value) for key, value in metadata.items()}
    entries = _general_first(entries | description.entries_for(checkpoint.tensors, checkpoint.vocabulary.metadata))
    recipe = Recipe(path, metadata, entries, checkpoint.tensors | mtp.tensors, mix, request.options)
    recipe.warnings += [*checkpoint.decoder.warnings, *mtp.warnings]
    return recipe


def _projector_layout(
    checkpoint: Checkpoint, description: Description, path: Path, mix: Mix
) -> tuple[Layout, list[str]]:
    """With its warnings."""
    tensors = checkpoint.projector_tensors
    entries = entries_of(checkpoint.projector.metadata | _general_keys(checkpoint, "mmproj", mix))
    entries += description.entries_for(tensors, {}).values()
    types = {name: type_of(name, tensor, mix.usual) for name, tensor in tensors.items()}
    wanted = {name: mix.usual for name, type_ in types.items() if type_ != Type.F32}
    warnings = [*checkpoint.projector.warnings, *fallback_warnings(path, wanted, types)]
    return lay_out(entries, ((name, tensor, types[name]) for name, tensor in tensors.items())), warnings


def _projector_type(request: Request, type_name: str) -> str:
    if request.mmproj_type is None:
        return type_name if type_name in PROJECTOR_TYPES else "f16"
    if request.mmproj_type.lower() not in PROJECTOR_TYPES:
        raise Error(f"{request.mmproj_type!r} is not a projector's type. Use one of: {', '.join(PROJECTOR_TYPES)}.")
    return request.mmproj_type.lower()


@naming_files()
def open_model(source: Folder, request: Request) -> tuple[Checkpoint, Description]:
    checkpoint = Checkpoint(source, request.base, request.vision_tower, request.like)
    checkpoint.base.spares_downloads = request.dry_run
    base = checkpoint.base if checkpoint.adapter else source  # an embedder's base may be a subfolder
    description = Description.of(source, base, checkpoint.config, checkpoint.decoder, request.metadata, request.name)
    return checkpoint, description


@naming_files()
def plan(source: Folder, request: Request, opened: tuple[Checkpoint, Description] | None = None) -> Conversion:
    """Finds every fault that shows without reading the weights' values, and what it can before they are downloaded."""
    type_name, force = check_type_name(request.type), request.force
    projector_type = _projector_type(request, type_name)
    options, size = request.options, request.options.size_label
    if type_name != "auto" and not (request.mmproj or options.split_max_size or options.split_max_tensors):
        check_output(_output_path(request.output, source.name, size or type_name), force)
    checkpoint, description = opened or open_model(source, request)
    has_projector = bool(checkpoint.vision) if request.mmproj is None else request.mmproj
    is_optional = request.mmproj is None and bool(checkpoint.vision and checkpoint.vision.is_optional)
    if has_projector and not is_optional:
        _ = checkpoint.projector  # which checks the tower's config before any weights are downloaded
    if type_name == "auto":
        type_name = "bf16" if checkpoint.tensors["token_embd.weight"].dtype == BF16 else "f16"
    path = _output_path(request.output, source.name, projector_type if request.mmproj else size or type_name)
    text = None if request.mmproj else _text_recipe(checkpoint, description, path, MIXES[type_name], request)
    projector = {}
    warnings: list[str] = []
    if has_projector:
        path = path if request.mmproj and "mmproj" in path.name else projector_beside(path)
        path = request.projector_output or path
        try:
            check_output(path, force)
            projector[path], warnings = _projector_layout(checkpoint, description, path, MIXES[projector_type])
        except Error as error:
            if not is_optional:
                raise
            warnings = [f"only the text model was written, and no projector: {error}"]
    inputs = {*checkpoint.files_used, *filter(None, [path_of(request.metadata)])}
    return Conversion(checkpoint, text, projector, options, inputs, force, warnings)


@naming_files()
def write(
    conversion: Conversion,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
    check: Callable[[list[Path]], None] | None = None,
) -> None:
    """`check` is given the filled files under their temporary names. If it raises, they never get their own."""
    text, options, done = conversion.text, conversion.options, 0
    total = sum(placed.tensor.size for layout in conversion.layouts.values() for placed in layout.tensors)

    def advance(weights: int) -> None:
        nonlocal done
        done += weights
        progress("converting", done, total)

    with ExitStack() as stack:
        workers = stack.enter_context(cluster_workers(options.scheduler) if options.scheduler else own_threads(threads))
        if text and (options.calibrate or options.size is not None):
            from .calibration import improver

            improve = conversion.improve or stack.enter_context(improver(text.path))
            improve(text, threads, progress)
            conversion.lay_out()
        layouts = conversion.layouts
        importances = text.importances() if text else None
        with whole_files({path: layout.size for path, layout in layouts.items()}, conversion.force) as partials:
            for partial, layout in zip(partials, layouts.values(), strict=True):
                fill(partial, layout, workers, importances, advance)
            if check:
                check(partials)
        if text and conversion.force:
            remove_other_splits(layouts, conversion.inputs)
    conversion.log_warnings()
