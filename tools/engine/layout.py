"""Which source file goes into which binary. Each goes somewhere, so that a patch's new file is never passed over."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..ggsmith._toolchain.errors import stop
from ..ggsmith._toolchain.systems import System

SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".m", ".s", ".S")

_BUILT_ELSEWHERE = ("cuda/backend.cu", "sycl/backend.cpp", "plan/reference.c")  # by backends.py and checks.py
_BACKEND_FOLDERS = ("gpu", "cuda", "sycl")
_MAIN = re.compile(r"^int\s+main\s*\(", re.MULTILINE)
_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Layout:
    library: list[Path]
    kernels: list[Path]  # compiled for each variant
    programs: dict[str, list[Path]]  # by what follows `ggsmith-` in the name


def _programs(sources: Path, mains: list[Path], helpers: list[Path]) -> dict[str, list[Path]]:
    """Each gets the helpers in apps/ itself, and those in its own folder below that."""
    apps, programs = sources / "apps", dict[str, list[Path]]()
    for main in mains:
        name = (main.parent.name if main.stem == "main" else main.stem).removeprefix("ggsmith-")
        if name in programs:
            stop(f"{programs[name][0]} and {main} would both become ggsmith-{name}. Rename one.")
        own = main.parent if apps in main.parent.parents else None
        programs[name] = [main, *(path for path in helpers if path.parent == apps or own in path.parents)]
    for path in (path for path in helpers if not any(path in each for each in programs.values())):
        programs = {name: [*each, path] for name, each in programs.items()}  # its folder has no program of its own
    return programs


def read(sources: Path, system: System) -> Layout:
    paths = (path for path in sorted(sources.rglob("*")) if path.suffix in (*SOURCE_SUFFIXES, ".h") and path.is_file())
    texts = {path: path.read_text("utf-8", "replace") for path in paths}
    included = {
        (folder / name).resolve()
        for path, text in texts.items()
        for name in _INCLUDE.findall(text)
        if name.endswith(SOURCE_SUFFIXES)
        for folder in (path.parent, sources)
    }
    other_system = sources / "base" / ("posix" if system.os == "windows" else "windows")
    library, kernels, mains, helpers = (list[Path]() for _ in range(4))
    for path, text in texts.items():
        place = path.relative_to(sources)
        is_elsewhere = place.as_posix() in _BUILT_ELSEWHERE or other_system in path.parents
        if path.suffix == ".h" or is_elsewhere or path.resolve() in included:
            continue
        if place.parts[0] in _BACKEND_FOLDERS:
            stop(f"{path} would not be compiled: a GPU back end is one file. Include it from there, or move it.")
        if path.suffix != ".c":
            stop(f"{path} would not be compiled: the engine is C. Build it as a project of its own, with libggsmith.")
        (mains if _MAIN.search(text) else {"apps": helpers, "cpu": kernels}.get(place.parts[0], library)).append(path)
    return Layout(library, kernels, _programs(sources, mains, helpers))
