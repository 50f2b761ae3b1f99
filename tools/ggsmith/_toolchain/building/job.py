"""One variant's build: its folders, and the commands that its build system takes.

build/<variant>/                  the project's build folder; with Make and SCons, also its sources
build/work/<variant>/source/      with CMake, its sources
build/work/<variant>/tools/       the compiler scripts
build/work/<variant>/log          what the last build printed
"""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._errors import Error
from .. import archives, compilers, extensions
from ..cpus import Variant
from . import placeholders, toolchain
from .recipe import Recipe
from .toolchain import Toolchain
from .tree_copy import TreeCopy

WORK = "work"

_SETTINGS = ".ggsmith-settings"  # marks a build folder as ours
_MAKEFILE = re.compile(r"(.*/)?(GNUmakefile|[Mm]akefile[^/]*|[^/]*\.(mk|mak))")
_CMAKE_SYSTEMS = {"linux": "Linux", "windows": "Windows", "macos": "Darwin"}
_CMAKE_DEFAULTS = ("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON")

# CMake would pad run paths with empty entries, which stand for the current folder. Each generator has its way out.
_WITH_MAKE = ("-G", "Unix Makefiles", "-DCMAKE_NO_BUILTIN_CHRPATH=ON")
_WITH_NINJA = ("-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",)


class Job:
    def __init__(
        self, recipe: Recipe, variant: Variant, tools: Toolchain, trees: Mapping[str, Path], out: Path
    ) -> None:
        self.recipe, self.variant, self.tools = recipe, variant, tools
        self.flags = extensions.cpu_flags(variant, tools.c.family)
        self.top, self.work = out / variant.name, out / WORK / variant.name
        self._out, self._tree = out.resolve(), trees[recipe.source]
        self._copy = self.work / "source" if recipe.system == "cmake" else self.top
        self.folder = self.top if recipe.system == "cmake" else self.top / recipe.folder  # where the programs are
        self._scripts = (self.work / "tools").resolve()
        self._options = placeholders.options_for(recipe, variant, self.flags, trees)
        if not (self._tree / recipe.folder).is_dir():
            raise Error(f"{recipe.where} has folder = {recipe.folder!r}, which {recipe.source} lacks. Correct it.")
        if os.path.lexists(self.top) and not (self.top / _SETTINGS).exists():
            raise Error(f"{self.top} exists, and is not from `ggsmith build`. Move it, or build from another folder.")

    def _build_tools(self) -> list[str]:
        generator = "ninja" if re.search(r"(^| )-G ?Ninja", " ".join(self._options)) else "make"
        return {"cmake": ["cmake", generator], "make": ["make"], "scons": []}[self.recipe.system]

    def _configuring(self) -> list[str]:
        if self.recipe.system != "cmake":
            return []
        system = self.tools.system
        words = ["cmake", "-S", str((self._copy / self.recipe.folder).resolve()), "-B", "."]
        words += _WITH_NINJA if "ninja" in self._build_tools() else _WITH_MAKE
        if self.tools.is_cross:
            words += [f"-DCMAKE_SYSTEM_NAME={_CMAKE_SYSTEMS[system.os]}", f"-DCMAKE_SYSTEM_PROCESSOR={system.arch}"]
        if system.os == "macos":  # CMake would name each library by its whole path, unless it runs on a Mac
            words += ["-DCMAKE_BUILD_WITH_INSTALL_NAME_DIR=ON", "-DCMAKE_INSTALL_NAME_DIR=@loader_path"]
        return [*words, "--no-warn-unused-cli", *_CMAKE_DEFAULTS, *self._options]

    def _building(self, jobs: int) -> list[str]:
        targets = self.recipe.targets
        if self.recipe.system == "cmake":
            return ["cmake", "--build", ".", "--parallel", str(jobs), *(["--target", *targets] if targets else [])]
        if self.recipe.system == "make":
            named = (f"{variable}={script}" for variable, script in self.tools.variables.items())
            return ["make", f"--jobs={jobs}", *named, *self._options, *targets]
        scons = [sys.executable, "-P", str(Path(__file__).with_name("project_scons.py"))]
        return [*scons, "-Q", f"--jobs={jobs}", *self._options, *targets]

    def _variables(self) -> dict[str, str]:
        cuda = {"CUDACXX": toolchain.SCRIPTS["NVCC"]} if "NVCC" in self.tools.compilers else {}  # CMake's name
        return {
            **self.tools.variables,
            **cuda,
            "PATH": os.pathsep.join([str(self._scripts), *os.get_exec_path()]),
            "SOURCE_DATE_EPOCH": str(archives.timestamp()),
            "CCACHE_BASEDIR": str(self._out),
            "GIT_CEILING_DIRECTORIES": str(self._out),  # or `git describe` would describe the user's repository
        }

    def _start_afresh(self, settings: str) -> None:
        (self.top / _SETTINGS).parent.mkdir(parents=True, exist_ok=True)
        (self.top / _SETTINGS).write_text("")  # it stays ours if this is interrupted
        for path in [self.work, *(path for path in self.top.iterdir() if path.name != _SETTINGS)]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        self._scripts.mkdir(parents=True)
        for name, text in self.tools.scripts(self.variant, self._scripts, self._out).items():
            (self._scripts / name).write_bytes(os.fsencode(text))
            (self._scripts / name).chmod(0o755)
        (self.top / _SETTINGS).write_text(settings)

    def _is_current(self, settings: str, copy: TreeCopy) -> bool:
        """Make cannot tell that a rule has changed, or that a program has lost a source."""
        if not (self._scripts.is_dir() and self.top.is_dir() and (self.top / _SETTINGS).read_text() == settings):
            return False
        return self.recipe.system != "make" or not (copy.removed() or any(map(_MAKEFILE.fullmatch, copy.changed())))

    def prepare(self, jobs: int, verbose: bool) -> dict[str, Any]:
        """Brings the folders up to date, and returns the job as schedule.py takes it."""
        for program in self._build_tools():
            compilers.require((program,), "program", "Install it.")
        fingerprints = [compiler.fingerprint for compiler in self.tools.compilers.values()]
        described = [self.recipe.source, self.recipe.system, self.recipe.folder, self._options, self._configuring()]
        described += [fingerprints, list(self.tools.scripts(self.variant, self._scripts, self._out).values())]
        settings = hashlib.sha256(repr([described, archives.timestamp()]).encode()).hexdigest()
        products = [self._tree / self.recipe.folder / program for program in self.recipe.programs]
        copy = TreeCopy(self._tree, self._copy, self.work / "copied.json", products)
        if not self._is_current(settings, copy):
            self._start_afresh(settings)
        elif self.recipe.system == "make" and (changed := copy.changed()):
            copy.touch_includers(changed)
        copy.update()
        for name in ("log", "failed"):
            (self.work / name).unlink(missing_ok=True)
        return {
            "variant": self.variant.name,
            "folder": str(self.folder.resolve()),
            "variables": self._variables(),
            "configure": self._configuring(),
            "listing": hashlib.sha256(repr(sorted(copy.versions)).encode()).hexdigest(),
            "build": self._building(jobs),
            "verbose": verbose,
        }

    def used_compilers(self) -> list[str]:
        return self.tools.used_from(self._scripts)

    def _program(self, name: str) -> Path:
        for path in (self.folder / name, self.folder / (name + self.tools.system.program_suffix)):
            if path.is_file():
                return path
        found = [path.relative_to(self.folder) for path in self.folder.rglob(Path(name).name) if path.is_file()]
        remedy = f"Did you mean {found[0]}?" if found else "Check `programs` and `targets`."
        raise Error(f"{self.recipe.where} lists {name}, which the build did not make in {self.folder}. {remedy}")

    def programs(self) -> list[Path]:
        """It refuses a build that did not do what was asked."""
        programs = list(map(self._program, self.recipe.programs))
        if not self.used_compilers() and not any("{flags}" in each for each in self.recipe.options):
            raise Error(
                f"{self.recipe.source} did not compile with CC or CXX, so {self.top} lacks that variant's flags. "
                "Patch its build to use them, or pass {flags} in the manifest's `options`."
            )
        return programs
