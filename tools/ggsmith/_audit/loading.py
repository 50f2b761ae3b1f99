"""Finds the libraries that a binary ships with, as the system's loader would."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field

from .binary import Binary
from .instructions import Use
from .packages import Place, Tree

OWN_FOLDER = ("$ORIGIN", "${ORIGIN}", "@loader_path", "@executable_path")


@dataclass(eq=False)
class File:
    place: Place
    binary: Binary  # without its code
    uses: list[Use]
    is_given: bool  # or else reached through a run path alone
    loads: dict[str, "File"] = field(default_factory=dict)  # those of its needed libraries that are shipped


def _expanded(path: str, file: File) -> list[str]:
    """Nothing if the path does not start from the file's own folder, since it then leads to the system's."""
    start, slash, rest = path.partition("/")
    return [posixpath.dirname(file.place.path) + slash + rest] if start in OWN_FOLDER else []


def _candidates(library: str, file: File, folders: list[str]) -> list[str]:
    if file.binary.is_windows:
        return [f"{folder}/{name}" for folder in folders for name in (library, library.lower())]
    name = library.removeprefix("@rpath/")
    if "/" in name and name == library:
        return _expanded(library, file)
    return [f"{folder}/{name}" for folder in folders]


def link(root: File, find: Callable[[Tree, str, File], File | None]) -> None:
    """Fills in `loads` for a file and for all that it loads. A library that is loaded already is not looked for."""
    loaded: dict[str, File | None] = {}
    queue: list[tuple[File, list[str]]] = [(root, [])]
    for file, inherited in queue:
        run_paths = ["$ORIGIN"] if file.binary.is_windows else file.binary.run_paths
        own = [folder for path in run_paths for folder in _expanded(path, file)]
        handed_on = own + inherited if file.binary.inherits_run_paths else inherited
        for library in file.binary.needed:
            if library not in loaded:
                paths = _candidates(library, file, handed_on if file.binary.inherits_run_paths else own)
                loaded[library] = next(filter(None, (find(file.place.tree, path, file) for path in paths)), None)
                if found := loaded[library]:
                    queue.append((found, handed_on))
            if found := loaded[library]:
                file.loads.setdefault(library, found)
