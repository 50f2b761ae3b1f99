"""Reads every binary of some paths, and the libraries that they ship with."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from .._toolchain.cpus import Variant
from . import binary, instructions, loading
from .binary import NoCodeError, UnreadableError
from .loading import File
from .packages import DISK, Place, Tree, Walk


class Survey:
    """A file that the user named and that cannot be audited is an error. One that was only found is a fault."""

    def __init__(self, paths: Sequence[Path], variant: Variant | None, skip: Sequence[str], follow: bool) -> None:
        self.files: list[File] = []
        self.walk = Walk(skip)
        self._variant = variant
        self._by_path: dict[tuple[Tree, str], list[File]] = {}  # a universal file has several
        for path in sorted(paths, key=Path.is_dir):  # so that a file counts as named even if its folder is too
            self._read(self.walk.binaries(path), is_given=True)
        if not self.files and self.walk.faults:
            raise UnreadableError(self.walk.faults[0])
        if not self.files:
            raise UnreadableError(
                f"there is no binary to audit in {', '.join(map(str, paths))}. "
                "Give programs, libraries or object files, or a package that holds some."
            )
        for file in list(self.files) if follow else []:
            loading.link(file, self._find)

    def _read(self, binaries: Iterable[tuple[Place, bytes]], is_given: bool) -> None:
        for place, content in binaries:
            try:
                self._add(place, binary.parse(place.name, content), is_given)
            except UnreadableError as error:
                if place.is_named:
                    raise
                if isinstance(error, NoCodeError):
                    self.walk.notes.append(f"{place.name} holds no code for a CPU.")
                else:
                    self.walk.faults.append(str(error))

    def _add(self, place: Place, read: binary.Binary, is_given: bool) -> None:
        variant = self._variant
        if variant and read.arch != variant.arch:
            if place.is_slice:
                self.walk.notes.append(f"{place.name} is for another architecture.")
                return
            remedy = "Name a variant of the file's own." if place.is_named else "Leave it out with --skip."
            raise UnreadableError(
                f"{place.name} is for {read.arch or 'another architecture'}, "
                f"and {variant.name} is a variant of {variant.arch}. {remedy}"
            )
        if not read.arch:
            raise UnreadableError(f"{place.name} is for neither x86-64 nor 64-bit Arm. Leave it out with --skip.")
        file = File(place, replace(read, code=[]), instructions.uses(read), is_given)
        self.files.append(file)
        self._by_path.setdefault((place.tree, place.path), []).append(file)

    def _find(self, tree: Tree, path: str, loader: File) -> File | None:
        """A path in an archive never leads to the disk."""
        if not (resolved := tree.resolve(path)):
            return None
        if tree is DISK and (tree, resolved) not in self._by_path and os.path.isfile(resolved):  # noqa: PTH113 - Path raises for a long name
            self._read(self.walk.binaries(Path(resolved), is_named=False), is_given=False)
        found = self._by_path.get((tree, resolved), [])
        return next((file for file in found if file.binary.arch == loader.binary.arch), None)
