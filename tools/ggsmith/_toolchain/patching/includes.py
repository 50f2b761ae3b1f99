"""Gives the compiler each header that a file needs, without knowing the include folders of the user's build.

Each name gets a one-line header in a scratch folder, which includes the file that the name is taken to mean. Passing
whole folders would let their other files hide the system's. A header that exists nowhere gets a stand-in, so that the
compiler goes on past it."""

import enum
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .trees import Project, Tree, normalized

_INCLUDE = re.compile(r'^\ufeff?[ \t]*#[ \t]*include[ \t]*(["<])([^">\n\0]{1,200})[">]', re.M)

# Sources carry their own versions of these for other systems. The system's are the ones to use.
_SYSTEM_HEADER = re.compile(
    r"[^.]*|(sys|net|netinet|arpa|linux|bits|asm)/.*|(std\w+|\w*intrin|alloca|assert|byteswap|complex|cpuid|ctype|dirent"
    r"|dlfcn|endian|errno|fcntl|fenv|float|fnmatch|getopt|glob|inttypes|libgen|limits|locale|malloc|math|netdb|omp|poll"
    r"|pthread|pwd|regex|sched|semaphore|setjmp|signal|string|strings|syslog|termios|threads|time|unistd|wchar|wctype)\.h"
)
_ROOM_ABOVE = "up/" * 8  # so that a name which starts with ../ stays in the scratch folder


class Absence(enum.Enum):
    GONE = enum.auto()  # the old pin had it
    GENERATED = enum.auto()  # the source's build makes it
    MISSING = enum.auto()


@dataclass(frozen=True)
class StandIn:
    header: str
    absence: Absence
    moved_to: str | None = None


def _filled_in(template: Path) -> str:
    """As CMake or autoconf would write it if every answer were no."""
    text = template.read_text("utf-8", "replace")
    text = re.sub(r"#\s*cmakedefine01\s+(\w+)", r"#define \1 0", text)
    return re.sub(r"@\w+@|\$\{\w+\}", "0", re.sub(r"#\s*(cmake|meson)define\b.*", "", text))


class Includes:
    """For one file at one commit. `earlier` is what `found` was at the old pin."""

    def __init__(
        self, tree: Tree, project: Project, scratch: Path, folders: Sequence[str], earlier: Mapping[str, list[str]]
    ) -> None:
        self.found: dict[str, list[str]] = {}  # each name in the user's code: its file, and the source's namesakes
        self.stand_ins: dict[Path, StandIn] = {}
        self._tree, self._project, self._scratch = tree, project, scratch
        self._folders, self._earlier = folders, earlier
        self._links = scratch / "links"
        self._maps = {'"': scratch / "quoted" / _ROOM_ABOVE, "<": scratch / "angled" / _ROOM_ABOVE}
        self._seen: set[Path] = set()
        self._pending: list[Path] = []
        for folder in self._maps.values():
            folder.mkdir(parents=True)

    @property
    def flags(self) -> list[str]:
        return [f"-iquote{self._maps[chr(34)]}", f"-I{self._maps['<']}"]

    def original(self, path: Path) -> Path:
        return Path("/", path.relative_to(self._links)) if path.is_relative_to(self._links) else path

    def is_users(self, path: Path) -> bool:
        place = self._tree.relative(path)
        return path.is_relative_to(self._links) if place is None else place in self._tree.overlays

    def start(self, path: Path) -> Path:
        """Returns the path to compile. Both sides of an #if are followed here, which does no harm."""
        entry = self._visit(path)
        self._follow()
        return entry

    def supply(self, name: str, includer: Path) -> bool:
        """For a header that the compiler then did not find. Returns whether there is a point in trying again."""
        forwarder = self._forwarder("<", name)
        if not forwarder:
            return False
        includer = self.original(includer)
        if not self._resolve("<", name, includer, needed=True):
            self._stand_in(forwarder, name, includer)
        self._follow()
        return forwarder.is_file()

    def _visit(self, path: Path) -> Path:
        """The user's files are read through links, so that a copy of the source beside them stays out of reach."""
        entry = path if self._tree.relative(path) else self._links / path.relative_to(path.anchor)
        if path not in self._seen:
            self._seen.add(path)
            self._pending.append(path)
            if entry != path:
                entry.parent.mkdir(parents=True, exist_ok=True)
                entry.symlink_to(path)
        return entry

    def _follow(self) -> None:
        while self._pending:
            includer = self._pending.pop(0)
            for bracket, name in _INCLUDE.findall(includer.read_text("utf-8", "replace")):
                self._resolve(bracket, name, includer, needed=False)

    def _forwarder(self, bracket: str, name: str) -> Path | None:
        """None if the name has one already, or can have none."""
        path = normalized(self._maps[bracket] / name)
        is_free = not os.path.lexists(path) and not any(folder.is_file() for folder in path.parents)
        return path if is_free and path.is_relative_to(self._scratch) and not path.is_relative_to(self._links) else None

    def _forward(self, forwarder: Path, target: Path | None, text: str = "") -> None:
        forwarder.parent.mkdir(parents=True, exist_ok=True)
        forwarder.write_bytes(os.fsencode(f'#include "{self._visit(target)}"\n' if target else text))

    def _resolve(self, bracket: str, name: str, includer: Path, needed: bool) -> bool:
        place = self._tree.relative(includer)
        is_users = place is None or place in self._tree.overlays
        beside = normalized(includer.parent / name)
        is_beside = (bracket == '"' or needed) and beside.is_file()
        if is_beside and not needed and (self._tree.relative(beside) or not self._project.copy_of(beside)):
            self._visit(beside)
            if is_users and place and self._tree.relative(beside) not in self._tree.overlays:
                self._record(name, beside)
            return True
        forwarder = self._forwarder(bracket, name)
        if not forwarder or (_SYSTEM_HEADER.fullmatch(name) and not needed):
            return False
        if is_users and name in self._earlier:
            target = self._as_before(name)
            if not target and not self._templates(name):
                moved_to = self._tree.moves.get(self._earlier[name][0])
                self.stand_ins[forwarder] = StandIn(name, Absence.GONE, moved_to)
                self._forward(forwarder, self._tree.root / moved_to if moved_to else None)
                return True
        else:
            target = beside if is_beside else self._search(name, includer, needed)
            if target and not self._tree.relative(target) and (copied := self._project.copy_of(target)):
                target = self._tree.root / copied
        if not target or not target.is_file():
            return False
        self._forward(forwarder, target)
        if is_users:
            self._record(name, target)
        return True

    def _record(self, name: str, target: Path) -> None:
        self.found.setdefault(name, [self._tree.relative(target) or str(target), *self._tree.matches(name)])

    def _as_before(self, name: str) -> Path | None:
        """The same file, or one that is new. A namesake that was there all along is some other header."""
        before = self._earlier[name]
        arrivals = [] if name.startswith("..") else [path for path in self._tree.matches(name) if path not in before]
        arrivals.sort(key=lambda path: path != self._tree.moves.get(before[0]))
        return next((path for place in (before[0], *arrivals) if (path := self._tree.root / place).is_file()), None)

    def _search(self, name: str, includer: Path, needed: bool) -> Path | None:
        place, matches = self._tree.relative(includer), self._tree.matches(name)
        if own := self._project.by_flags(name) or (None if place else self._project.near(includer, name)):
            return own
        above = [Path(place).parents[depth] for depth in range(place.count("/"))] if place else []
        for folder in (*map(Path, self._folders), *(outer / inner for outer in above for inner in ("", "include"))):
            if (folder / name).as_posix() in matches:
                return self._tree.root / folder / name
        if matches:
            return self._tree.root / matches[0]
        return self._project.anywhere(name) if needed else None

    def _templates(self, name: str) -> list[str]:
        names = (f"{name}.in", f"{name}.cmake", f"{name}.cmake.in", f"{name}.cmakein")
        return [path for template in names for path in self._tree.matches(template)]

    def _stand_in(self, forwarder: Path, name: str, includer: Path) -> None:
        templates, place = self._templates(name), self._tree.relative(includer)
        is_generated = templates or Path(name).name in re.findall(r"[\w.+-]+", self._tree.build_scripts(place))
        self.stand_ins[forwarder] = StandIn(name, Absence.GENERATED if is_generated else Absence.MISSING)
        self._forward(forwarder, None, _filled_in(self._tree.root / templates[0]) if templates else "")
