"""What a new tree takes away from the user's code: headers that it includes, and functions that it calls."""

import functools
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import c_source

HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl")


@dataclass(frozen=True)
class LostHeader:
    header: str
    moved_to: str | None
    included_by: list[str]

    def __str__(self) -> str:
        fate = f"gone, moved to {self.moved_to}" if self.moved_to else "gone"
        return f"{self.header}: {fate}\n    included by {', '.join(self.included_by)}"


@dataclass(frozen=True)
class LostFunction:
    name: str
    change: str  # removed, changed, or moved to a header that the user's code does not include
    old: list[str]
    new: list[str]
    moved_to: str | None
    called_by: list[str]

    def __str__(self) -> str:
        fate = {"changed": "changed its signature", "moved": f"moved to {self.moved_to}"}.get(self.change, self.change)
        details = [*(f"was {text}" for text in self.old), *(f"now {text}" for text in self.new)]
        return "\n    ".join([f"{self.name}: {fate}", *details, f"called by {', '.join(self.called_by)}"])


class Tree:
    """The include path is unknown, so an #include means every file whose path ends that way."""

    def __init__(self, root: Path) -> None:
        self._by_name: dict[str, list[str]] = {}
        for path in sorted(root.rglob("*")):
            if path.is_file():
                self._by_name.setdefault(path.name, []).append(path.relative_to(root).as_posix())
        self.read = functools.cache(lambda name: c_source.read(root / name))

    @property
    def headers(self) -> list[str]:
        return [path for paths in self._by_name.values() for path in paths if path.endswith(HEADER_SUFFIXES)]

    def matches(self, include: str) -> list[str]:
        """It may also come from outside the tree, as in ../llama.cpp/include/llama.h."""
        tail = "/" + posixpath.normpath(include).replace("../", "")
        namesakes = self._by_name.get(posixpath.basename(tail), [])
        inside = [path for path in namesakes if f"/{path}".endswith(tail)]
        return inside or [path for path in namesakes if tail.endswith(f"/{path}") and include.startswith(("..", "/"))]

    def reachable(self, headers: Iterable[str]) -> list[str]:
        found = list(dict.fromkeys(headers))
        for header in found:
            for include in self.read(header).includes:
                beside = posixpath.normpath(posixpath.join(posixpath.dirname(header), include))
                paths = self.matches(include)
                found += [path for path in ([beside] if beside in paths else paths) if path not in found]
        return found

    def declarations(self, headers: Iterable[str]) -> dict[str, dict[str, str]]:
        """For each function, its signatures and where each is."""
        found: dict[str, dict[str, str]] = {}
        for header in headers:
            for function in self.read(header).functions:
                found.setdefault(function.name, {})[str(function)] = header
        return found


def _with_own_headers(paths: Iterable[Path]) -> tuple[dict[Path, c_source.File], dict[str, list[str]]]:
    """The user's files, with the headers that lie beside them; and each other include, with who has it."""
    files: dict[Path, c_source.File] = {}
    includers: dict[str, list[str]] = {}
    pending = list(paths)
    for path in pending:  # which grows meanwhile
        files[path] = c_source.read(path)
        for include in files[path].includes:
            if "/" in include or not (own := path.with_name(include or path.name)).is_file():
                includers.setdefault(include, []).append(str(path))
            elif own not in pending:
                pending.append(own)
    return files, includers


def losses(
    user_files: Iterable[Path], old: Tree, new: Tree, moves: Mapping[str, str | None]
) -> tuple[list[LostHeader], list[LostFunction]]:
    files, includers = _with_own_headers(user_files)
    headers = [
        LostHeader(include, moves.get(old.matches(include)[0]), names)
        for include, names in sorted(includers.items())
        if old.matches(include) and not new.matches(include)
    ]
    before = old.declarations(old.reachable(path for include in includers for path in old.matches(include)))
    included = [path for include in includers for path in new.matches(include)]
    reachable = new.reachable([*included, *(header.moved_to for header in headers if header.moved_to)])
    after = new.declarations(reachable)
    provided = {name for header in reachable for name in new.read(header).macros} - after.keys()
    provided |= {name for file in files.values() for name in file.defined | file.macros}
    everywhere = functools.cache(lambda: new.declarations(new.headers))

    functions = []
    for name, was in sorted(before.items()):
        callers = [str(path) for path, file in files.items() if name in file.used]
        if callers and name not in provided and not was.keys() <= after.get(name, {}).keys():
            now = after.get(name) or everywhere().get(name, {})
            change = "removed"
            if now:
                change = "moved" if was.keys() <= now.keys() else "changed"
            moved_to = next(iter(now.values())) if now and name not in after else None
            functions.append(LostFunction(name, change, list(was), list(now), moved_to, callers))
    return headers, functions
