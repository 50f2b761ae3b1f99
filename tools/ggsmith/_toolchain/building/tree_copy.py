"""Keeps a variant's own copy of a staged tree up to date. Builds write among their sources, so none can share one."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

_COMPILED = {".c", ".cc", ".cpp", ".cxx", ".cu", ".S"}
_INCLUDED = {*_COMPILED, ".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".def"}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<](?:[^">\n]*/)?([^">/\n]+)', re.MULTILINE)


def _version(path: Path) -> str:
    """Staging keeps a file's time for as long as its contents stay."""
    status = path.lstat()
    return str(path.readlink()) if path.is_symlink() else f"{status.st_mtime_ns} {status.st_size} {status.st_mode}"


class TreeCopy:
    def __init__(self, tree: Path, copy: Path, record: Path, products: Collection[Path]) -> None:
        """Objects and `products` stay behind: a folder that was once built by hand has them, for some other CPU."""
        self._tree, self._copy, self._record = tree, copy, record
        paths = [path for path in tree.rglob("*") if path.suffix != ".o" and path not in products]
        self._folders = [path.relative_to(tree) for path in paths if path.is_dir() and not path.is_symlink()]
        files = (path for path in paths if path.is_symlink() or not path.is_dir())
        self.versions = {str(path.relative_to(tree)): _version(path) for path in files}

    def _copied(self) -> dict[str, str]:
        return json.loads(self._record.read_text()) if self._record.exists() else {}

    def changed(self) -> list[str]:
        copied = self._copied()
        return [name for name, version in self.versions.items() if copied.get(name) != version]

    def removed(self) -> list[str]:
        return sorted(self._copied().keys() - self.versions.keys())

    def update(self) -> None:
        """What is copied in one go gets one time, so that no shipped file seems older than those it was made from."""
        for name in self.removed():
            (self._copy / name).unlink(missing_ok=True)
        for folder in (Path(), *self._folders):
            (self._copy / folder).mkdir(parents=True, exist_ok=True)
        now = None
        for name in self.changed():
            copy = self._copy / name
            shutil.rmtree(copy) if copy.is_dir() and not copy.is_symlink() else copy.unlink(missing_ok=True)
            shutil.copy(self._tree / name, copy, follow_symlinks=False)
            now = now or copy.lstat().st_mtime_ns
            os.utime(copy, ns=(now, now), follow_symlinks=False)
        (partial := self._record.with_suffix(".partial")).write_text(json.dumps(self.versions))
        partial.replace(self._record)

    def touch_includers(self, changed: Collection[str]) -> None:
        """For Makefiles that do not list their headers. It goes by file names alone, and so may touch too many."""
        includers = defaultdict(set)
        for name in self.versions:
            if Path(name).suffix in _INCLUDED and (self._copy / name).is_file():
                for header in _INCLUDE.findall((self._copy / name).read_bytes()):
                    includers[os.fsdecode(header)].add(name)
        pending = list(changed)
        while pending:
            for name in includers.pop(Path(pending.pop()).name, ()):
                pending.append(name)
                if Path(name).suffix in _COMPILED:
                    (self._copy / name).touch()
