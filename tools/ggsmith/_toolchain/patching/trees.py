"""The two places where a header may be: a pinned tree, and the user's own project."""

import functools
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

_BUILD_FILES = ("CMakeLists.txt", "Makefile", "GNUmakefile", "meson.build", "SConstruct", "SConscript")
_CMAKE_STANDARD = re.compile(r"(?:CXX_STANDARD\s+|cxx_std_)(11|14|17|20|23)\b")
_STANDARD_FLAG = re.compile(r"std=(?:c|gnu)\+\+(11|14|17|20|23)\b")


def normalized(path: Path | str) -> Path:
    """Absolute and without `..`. Links are not followed, since a compiler looks for headers beside the link."""
    return Path(os.path.normpath(Path(path).absolute()))


def _first_file(paths: Iterable[Path]) -> Path | None:
    return next((path for path in map(normalized, paths) if path.is_file()), None)


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = normalized(root)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for parent, folders, names in os.walk(self.root):
            folders[:] = [name for name in folders if not name.startswith(".")]
            prefix = Path(parent).relative_to(self.root).as_posix()
            for name in names:
                found.setdefault(name, []).append(f"{prefix}/{name}".removeprefix("./"))
        return found

    def files(self) -> list[str]:
        return sorted(path for paths in self._by_name.values() for path in paths)

    def matches(self, include: str) -> list[str]:
        """The files that some include folder would make this name mean, those nearest the top first.

        A name may also reach in from outside, as ../llama.cpp/include/llama.h does."""
        tail = "/" + posixpath.normpath(include).replace("../", "")
        namesakes = [path for path in self._by_name.get(posixpath.basename(tail), []) if (self.root / path).is_file()]
        found = [path for path in namesakes if f"/{path}".endswith(tail)]
        if not found and include.startswith(".."):
            found = [path for path in namesakes if tail.endswith(f"/{path}")]
        return sorted(found, key=lambda path: (path.count("/") - ("include" in path.split("/")), path))

    def relative(self, path: Path) -> str | None:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else None


class Tree(Folder):
    """A source at one commit, with the user's patches and overlays."""

    def __init__(self, root: Path, overlays: Mapping[str, Path], moves: Mapping[str, str | None]) -> None:
        super().__init__(root)
        self.overlays = overlays  # each place in the tree, and the user's file that is there
        self.moves = moves  # each file that the old pin had and this commit lacks, and where it went

    def build_scripts(self, place: str | None) -> str:
        """The text of those at the top, in src/, and in the folders above a file."""
        folders = {Path(), Path("src"), *Path(place or ".").parents}
        paths = (self.root / folder / name for folder in sorted(folders) for name in _BUILD_FILES)
        return "\n".join(path.read_text("utf-8", "replace") for path in paths if path.is_file())

    def cxx_standard(self, place: str | None) -> int:
        """What the build scripts ask for, or 0. Of plain flags the lowest counts, as others are for special cases."""
        text = re.sub(r"#.*", "", self.build_scripts(place))
        return int(max(_CMAKE_STANDARD.findall(text), default=0) or min(_STANDARD_FLAG.findall(text), default=0))


class Project(Folder):
    """The manifest's folder. A checkout or a staged copy of the source may lie in it or near it, at any commit."""

    def __init__(
        self, root: Path, files: Sequence[Path], flags: Sequence[str], source_names: Collection[str], old: Tree
    ) -> None:
        super().__init__(root)
        self._own_folders = {folder for path in (self.root / "manifest", *files) for folder in normalized(path).parents}
        self._file_folders = list(dict.fromkeys(path.parent for path in files))
        self._include_folders = re.findall(r"^-(?:I|iquote)\n?(.+)", "\n".join(flags), re.M)
        self._source_names, self._old = source_names, old

    def copy_of(self, path: Path) -> str | None:
        """The source's file of which this is a copy. The pinned tree's must be read in its place."""
        for folder in path.parents:
            if folder in self._own_folders:
                break
            place = path.relative_to(folder).as_posix()
            if (folder.name in self._source_names or (folder / ".git").exists()) and (self._old.root / place).is_file():
                return place
        return None

    def by_flags(self, include: str) -> Path | None:
        return _first_file(self.root / folder / include for folder in self._include_folders)

    def near(self, includer: Path, include: str) -> Path | None:
        """Where projects usually keep their own headers."""
        above = (folder for folder in includer.parents if folder.is_relative_to(self.root))
        usual = [folder / inner for folder in above for inner in ("", "include", "src")]
        return _first_file(folder / include for folder in (*usual, *self._file_folders))

    def anywhere(self, include: str) -> Path | None:
        paths = (self.root / name for name in self.matches(include))
        return next((path for path in paths if not self.copy_of(path)), None)
