"""What `-hf REPO[:TYPE]` stands for: the repository's own GGUF file, or its checkpoint, converted once."""

import logging
import os
import re
from pathlib import Path

from .._api.converting import DEFAULT_TYPE
from .._binding import library
from .._convert import pipeline
from .._convert.checkpoint.files import ADAPTER_FILES, MODEL_FILES
from .._convert.checkpoint.hub import HubModel
from .._convert.quantize import mixes
from .._convert.source_model import Checkpoint
from .._errors import Error
from .._names import part_names, projector_beside, unsplit_name
from .progress import writing_display


def _cache_folder() -> Path:
    general = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GGSMITH_CACHE") or general / "ggsmith")


def _converted(repo: HubModel, type_name: str, is_projector: bool) -> Path:
    """Keyed by the commit and by our version, so that neither new weights nor a corrected converter is missed.

    A file that was made without the hub's list of files may lack something. It serves only until that list is known."""
    name = Path(f"{mixes.check_type_name(type_name)}-{library.version()}.gguf")
    name = projector_beside(name) if is_projector else name
    folder = _cache_folder() / repo.location.replace("/", "--") / repo.commit
    certain, provisional = folder / "listed" / name, folder / "unlisted" / name
    if certain.is_file():
        return certain
    if not repo.is_listed and provisional.is_file():
        return provisional

    def plan(path: Path) -> pipeline.Conversion:  # forced, since another process may finish first
        return pipeline.plan(repo, pipeline.Request(path, type_name, force=True, mmproj=is_projector))

    conversion = plan(certain if repo.is_listed else provisional)
    if repo.is_listed and conversion.checkpoint and conversion.checkpoint.base.assumed_absent:  # an adapter's base
        conversion = plan(provisional)
    with writing_display(conversion) as progress:
        pipeline.write(conversion, progress=progress)
    return conversion.output


def _of_type(names: list[str], type_name: str) -> list[str]:
    return [
        name
        for name in names
        if re.search(rf"(^|[-_./]){re.escape(type_name)}\.gguf$", unsplit_name(name), re.IGNORECASE)
    ]


def _ready_made(repo: HubModel, names: list[str], type_name: str) -> Path:
    wanted = type_name or DEFAULT_TYPE
    matches = _of_type(names, wanted)
    found = matches if matches or type_name else names  # with no type asked for, a lone file of any will do
    if not found and not repo.is_listed:
        raise Error(
            f"{repo.location} has no GGUF file of the type {wanted} in the cache, and the hub could not say whether "
            f"one exists. Run this again with the hub in reach, or choose among: {', '.join(names)}."
        )
    if len(found) != 1:
        raise Error(
            f"{repo.location} has {len(matches)} GGUF files of the type {wanted}. "
            f"Put the end of one name after a colon, as in {repo.location}:q8_0. It has: {', '.join(names)}."
        )
    parts = [repo.require(name, "Choose a type whose parts are all there.") for name in part_names(found[0])]
    return parts[0]


def _ready_projectors(repo: HubModel) -> list[str]:
    return [name for name in repo.file_names if name.endswith(".gguf") and "mmproj" in name]


def _ready_projector(repo: HubModel, type_name: str) -> Path:
    names = _ready_projectors(repo)
    if not names and not repo.is_listed:
        raise Error(
            f"{repo.location} has no mmproj file in the cache, and the hub could not say whether one exists. "
            "Run this again with the hub in reach, or give one with --mmproj."
        )
    if not names:
        raise Error(f"{repo.location} has no mmproj file, so its model takes no images. Give one with --mmproj.")
    for preferred in filter(None, (type_name, "f16", "q8_0")):
        if matches := _of_type(names, preferred):
            return repo.require(matches[0])
    return repo.require(names[0])


def _ready_models(repo: HubModel) -> list[str]:
    """Empty if the repository is a checkpoint."""
    if any(map(repo.has, (*MODEL_FILES, *ADAPTER_FILES))):
        return []
    names = (name for name in repo.file_names if name.endswith(".gguf") and "mmproj" not in name)
    return [name for name in names if name == part_names(name)[0]]


def has_projector(reference: str) -> bool:
    repo = HubModel(reference.partition(":")[0])
    if not _ready_models(repo):
        return bool(Checkpoint(repo).vision)
    if not repo.is_listed and not _ready_projectors(repo):
        logging.getLogger("ggsmith").warning(f"{repo.location}: the cache has no mmproj file, so images are refused.")
    return bool(_ready_projectors(repo))


def fetch(reference: str, is_projector: bool = False) -> Path:
    location, _, type_name = reference.partition(":")
    repo = HubModel(location)
    if ready := _ready_models(repo):
        return _ready_projector(repo, type_name) if is_projector else _ready_made(repo, ready, type_name)
    return _converted(repo, type_name or DEFAULT_TYPE, is_projector)
