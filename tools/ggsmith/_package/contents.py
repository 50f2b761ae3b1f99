"""Finds what a variant ships: its programs, the listed files, and the project's own libraries that those need."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from .._audit import binary
from .._errors import Error
from .._toolchain.building.job import Job

_OWN_FOLDER = re.compile(r"^(\$ORIGIN|\$\{ORIGIN\}|@loader_path)(?=/|$)")


@dataclass
class Contents:
    files: dict[str, Path]  # by their places in the variant's folder
    programs: list[str]  # places
    binaries: list[Path] = field(default_factory=list)
    outside_libraries: set[str] = field(default_factory=set)  # which the user's system must have
    obstacles: list[str] = field(default_factory=list)  # to running anywhere else
    fixed_run_paths: set[str] = field(default_factory=set)


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return binary.is_binary(file.read(binary.HEAD_BYTES))


def _listed_files(job: Job) -> list[Path]:
    files = []
    for pattern in job.recipe.files:
        try:
            matches = sorted(job.folder.glob(pattern))
        except (ValueError, IndexError):
            matches = []
        if not (found := [path for match in matches for path in (match, *match.rglob("*")) if path.is_file()]):
            raise Error(f"{job.recipe.where} has {pattern} in `files`, which matches none in {job.folder}. Correct it.")
        files += found
    return files


def _own_library(job: Job, name: str, needer: Path, place: str, run_paths: list[str]) -> tuple[Path, str] | None:
    """Its file and its place. That is where a run path finds it, or else beside the binary that needs it."""
    beside = posixpath.join(posixpath.dirname(place), name)
    for run_path in run_paths:
        relative, is_relative = _OWN_FOLDER.subn(".", run_path)
        path = Path(os.path.relpath(needer.resolve().parent / relative / name))
        if path.is_file() and path.resolve().is_relative_to(job.top.parent.resolve()):
            reached = posixpath.normpath(posixpath.join(posixpath.dirname(place), relative, name))
            return path, reached if is_relative and not reached.startswith("../") else beside
    found = (Path(folder, name) for folder, _, names in os.walk(job.top) if name in names)
    nearest = min(found, key=lambda path: (len(path.parts), path), default=None)
    return (nearest, beside) if nearest else None


def collect(job: Job) -> Contents:
    def place_of(path: Path) -> str:
        return path.relative_to(job.top).as_posix()

    programs = job.programs()
    contents = Contents({place_of(path): path for path in (*programs, *_listed_files(job))}, [*map(place_of, programs)])
    pending = [place for place, path in contents.files.items() if path in programs or _is_binary(path)]
    for place in pending:
        path = contents.files[place]
        file = binary.read(path)
        if not any(map(path.samefile, contents.binaries)):
            contents.binaries.append(path)
        contents.fixed_run_paths |= {each for each in file.run_paths if not _OWN_FOLDER.match(each)}
        looks_nearby = file.is_windows or any(map(_OWN_FOLDER.match, file.run_paths))
        for needed in file.needed:
            name = posixpath.basename(needed)
            if not (own := _own_library(job, name, path, place, file.run_paths)):
                contents.outside_libraries.add(needed)
                continue
            if needed not in (name, f"@rpath/{name}", f"@loader_path/{name}"):
                contents.obstacles.append(f"{path} needs {needed} by that path. Link the library with a soname.")
            elif place in contents.programs and not looks_nearby:
                contents.obstacles.append(f"{path} would not find {name}. Link it with CC or CXX.")
            if own[1] not in contents.files:
                contents.files[own[1]] = own[0]
                pending.append(own[1])
    return contents
