"""Finds the binaries in files, folders and archives."""

import io
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from . import formats
from .binary import HEAD_BYTES, UnreadableError, is_binary
from .formats import Budget, Entry

DEEPEST_NESTING = 4
_MOST_LINKS = 40  # in one path, as on Linux

# Within a package, a zip or a compressed file of any other name is taken for data.
_ARCHIVE_NAMES = ("*.tar", "*.tar.[gx]z", "*.tar.bz2", "*.tar.zst", "*.t[gx]z", "*.zip", "*.whl", "*.conda", "*.jar")
_IMPORT_STUB = b"\0\0\xff\xff\0\0"  # a member of a Windows import library, which only names a DLL's function


def matches(name: str, patterns: Sequence[str]) -> list[str]:
    """The patterns that a file's name matches: as a whole, or from any of its folders on."""
    return [each for each in patterns if fnmatchcase(name, each) or fnmatchcase(name, f"*/{each}")]


@dataclass(eq=False)
class Tree:
    """The paths of one archive. They start with a slash, which is the archive's top."""

    links: dict[str, str] = field(default_factory=dict)

    def resolve(self, path: str) -> str | None:
        """None if the path leads out of the archive, or round in a circle."""
        done: list[str] = []
        rest, hops = path.split("/")[::-1], 0
        while rest:
            part = rest.pop()
            if part == "..":
                if not done:
                    return None
                done.pop()
            elif (target := self.links.get("/".join(["", *done, part]))) is not None:
                if (hops := hops + 1) > _MOST_LINKS:
                    return None
                done = [] if target.startswith("/") else done
                rest += target.split("/")[::-1]
            elif part not in ("", "."):
                done.append(part)
        return "/".join(["", *done])


class _Disk(Tree):
    def resolve(self, path: str) -> str | None:
        return None if "\0" in path else os.path.realpath(path)


DISK = _Disk()


@dataclass(frozen=True)
class Place:
    name: str  # as it is shown: dist/a.whl/a/core.so, or libz.a(inflate.o)
    tree: Tree
    path: str  # within the tree, with no links
    is_named: bool = False  # by the user, and not only found
    is_slice: bool = False  # of a universal file


class Walk:
    """Yields binaries, each once. What it cannot look into becomes a fault, and what needs no look a note."""

    def __init__(self, skip: Sequence[str]) -> None:
        self.faults: list[str] = []
        self.notes: list[str] = []
        self.link_names: set[str] = set()  # by which a library may be known too
        self._skip = skip
        self._seen: set[str] = set()

    def binaries(self, path: Path, is_named: bool = True) -> Iterator[tuple[Place, bytes]]:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            yield from self._folder(path)
        elif stat.S_ISREG(mode):
            yield from self._file(path, is_named)
        else:
            raise UnreadableError(f"{path} is not a regular file. Give a binary, an archive or a folder.")

    def _is_skipped(self, name: str) -> bool:
        if skipped := bool(matches(name, self._skip)):
            self.notes.append(f"{name} is skipped.")
        return skipped

    def _folder(self, top: Path) -> Iterator[tuple[Place, bytes]]:
        folders = [top]
        while folders:
            for path in sorted(folders.pop(0).iterdir()):
                if path.is_symlink():
                    self.link_names.add(path.name)
                    if not Path(os.path.realpath(path)).is_relative_to(top.resolve()):
                        self.notes.append(f"{path} is a link that leads out of {top}, and is not followed.")
                elif path.is_dir():
                    folders += [] if self._is_skipped(str(path)) else [path]
                elif path.is_file():
                    yield from self._file(path, is_named=False)

    def _file(self, path: Path, is_named: bool) -> Iterator[tuple[Place, bytes]]:
        place = Place(str(path), DISK, os.path.realpath(path), is_named)
        if place.path not in self._seen:
            self._seen.add(place.path)
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
                if self._is_wanted(place, head):
                    yield from self._contents(place, file, Budget(path.stat().st_size), depth=0)
                elif is_named and not matches(place.name, self._skip):
                    raise UnreadableError(
                        f"{path} is not an ELF, PE or Mach-O file, nor a tar, zip or ar archive. "
                        "If it is another kind of package, unpack it first."
                    )

    def _is_wanted(self, place: Place, head: bytes) -> bool:
        kind = formats.format_of(head)
        has_archive_name = matches(posixpath.basename(place.name), _ARCHIVE_NAMES)
        if kind in ("tar", "zip") and not (place.is_named or has_archive_name):
            return False
        return bool(kind or is_binary(head)) and not self._is_skipped(place.name)

    def _contents(self, place: Place, file: IO[bytes], budget: Budget, depth: int) -> Iterator[tuple[Place, bytes]]:
        file.seek(0)
        kind = formats.format_of(file.read(HEAD_BYTES))
        file.seek(0)
        if not kind:
            yield place, file.read()
            return
        try:
            if depth == DEEPEST_NESTING:
                raise formats.TooLargeError(f"has archives nested more than {DEEPEST_NESTING} deep")
            tree = Tree()
            for entry in formats.READERS[kind](file, budget):
                yield from self._member(place, kind, tree, entry, budget, depth + 1)
            return
        except formats.TooLargeError as error:
            if depth:
                raise
            fault = f"{place.name} {error}. If you trust it, unpack it and audit the folder."
        except formats.DAMAGE as error:
            fault = f"{place.name} is damaged, or is no archive that we read: {error}. Copy it again, or unpack it."
        if place.is_named:
            raise UnreadableError(fault)
        self.faults.append(fault)

    def _member(
        self, archive: Place, kind: str, tree: Tree, entry: Entry, budget: Budget, depth: int
    ) -> Iterator[tuple[Place, bytes]]:
        path = posixpath.normpath(entry.path)
        if kind in ("ar", "universal"):
            is_slice = archive.is_slice or kind == "universal"
            place = Place(f"{archive.name}({entry.path})", archive.tree, archive.path, is_slice=is_slice)
        else:
            place = Place(f"{archive.name}/{path}", tree, f"/{path}")
            if path.startswith(("/", "../")):
                self.faults.append(f"{archive.name} has the member {entry.path!r}, whose path leads out of it.")
        if entry.link is not None:
            tree.links[place.path] = entry.link
            self.link_names.add(posixpath.basename(path))
        elif entry.stream:
            head = entry.stream.read(HEAD_BYTES)
            is_payload = kind == "ar" and entry.path.startswith("data.tar")  # of a Debian package
            is_object = kind == "ar" and entry.path.endswith((".o", ".obj")) and not head.startswith(_IMPORT_STUB)
            if is_payload or self._is_wanted(place, head):
                budget.spend(max(entry.size, 0))
                content = head + entry.stream.read(max(entry.size - len(head), 0))
                yield from self._contents(place, io.BytesIO(content), budget, depth)
            elif is_object and not matches(place.name, self._skip):
                self.faults.append(f"{place.name} is in a format that we do not read. Audit what is linked from it.")
        elif archive.tree is DISK and depth == 1:  # a thin archive, which lists files beside it
            yield from self.binaries(Path(archive.name).parent / entry.path, is_named=False)
        else:
            self.faults.append(f"{place.name} is only named in a thin archive. Make the archive without `ar T`.")
