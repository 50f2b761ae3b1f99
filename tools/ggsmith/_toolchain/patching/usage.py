"""What a new pin does to the user's code. Each file is compiled at both pins, and an error that is new is a break."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .functions import HEADER_SUFFIXES, names_in
from .syntax import CXX, C, Checker, Compilation, Diagnostic, Dialect
from .trees import Tree

SOURCE_SUFFIXES = {".c": C} | dict.fromkeys((".cc", ".cpp", ".cxx", ".c++", ".C"), CXX)
OTHER_CODE_SUFFIXES = (".cu", ".cuh", ".hip", ".m", ".mm", ".inc", ".inl", ".ipp", ".tpp")

_CXX_STANDARDS = {14: "gnu++14", 17: "gnu++17", 20: "gnu++20", 23: "gnu++2b"}  # as gcc 11 and clang 14 spell them
_C_STANDARDS = ("gnu17", "gnu2x")

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


@dataclass(frozen=True)
class Unit:
    """A file to compile: one of used_by, one of an overlay, or one of upstream's that a patch changes."""

    name: str
    location: Path | str  # the user's file, or a place in the old pin's tree
    is_users: bool = True

    @property
    def suffix(self) -> str:
        return Path(self.location).suffix

    @property
    def place(self) -> str | None:
        return self.location if isinstance(self.location, str) else None

    def path_in(self, tree: Tree) -> Path:
        if isinstance(self.location, Path):
            return self.location
        path = tree.root / self.location
        return path if path.exists() else tree.root / (tree.moves.get(self.location) or self.location)


@dataclass(frozen=True)
class Baseline:
    """A file at the old pin."""

    unit: Unit
    compilation: Compilation
    cxx_standard: int  # that the old pin's build scripts ask for

    def compile_at(self, tree: Tree, checker: Checker) -> Compilation | None:
        dialect, asked = self.compilation.dialect, tree.cxx_standard(self.unit.place)
        if dialect.language == CXX and asked > self.cxx_standard:
            dialect = Dialect(CXX, max(dialect.standard, _CXX_STANDARDS.get(asked, "")))
        path = self.unit.path_in(tree)
        return checker.compile(path, dialect, tree, self.compilation.found) if path.is_file() else None


def _baseline(unit: Unit, old: Tree, checker: Checker, usual_language: str) -> Baseline:
    """Takes the first language and standard in which the file compiles, or else the one with the fewest errors."""
    asked = old.cxx_standard(unit.place)
    standards = {
        C: _C_STANDARDS,
        CXX: tuple(dict.fromkeys(_CXX_STANDARDS[n] for n in (max(asked, 17), 17, 20, 23, 14))),
    }
    languages = [usual_language, C, CXX] if unit.suffix == ".h" else [SOURCE_SUFFIXES.get(unit.suffix, CXX)]
    tried = []
    for language in dict.fromkeys(languages):
        for standard in standards[language]:
            tried.append(checker.compile(unit.path_in(old), Dialect(language, standard), old, {}))
            if not tried[-1].errors:
                return Baseline(unit, tried[-1], asked)
            if tried[-1].generated or tried[-1].errors[0].stand_in or not unit.is_users:  # no standard will cure that
                break
    return Baseline(unit, min(tried, key=lambda compilation: len(compilation.errors)), asked)


def baselines(units: Collection[Unit], old: Tree, checker: Checker) -> tuple[list[Baseline], list[Unit]]:
    """Also returns the files that nothing can check. A header is compiled by itself only if no source includes it."""
    sources = [unit for unit in units if unit.suffix in SOURCE_SUFFIXES]
    usual_language = CXX if any(SOURCE_SUFFIXES[unit.suffix] == CXX for unit in sources) else C
    found = side_by_side(lambda unit: _baseline(unit, old, checker, usual_language), sources)

    def unread() -> list[Unit]:
        read = {name for each in found for name in (*each.compilation.users_code, *each.compilation.upstream_code)}
        return [unit for unit in units if unit.name not in read and all(unit != each.unit for each in found)]

    headers = [unit for unit in unread() if unit.suffix in HEADER_SUFFIXES]
    found += side_by_side(lambda unit: _baseline(unit, old, checker, usual_language), headers)
    return found, unread()


def _new(before: list[Diagnostic], after: list[Diagnostic]) -> list[Diagnostic]:
    known = {diagnostic.identity for diagnostic in before}
    return [diagnostic for diagnostic in after if diagnostic.identity not in known]


def _some(texts: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(texts)[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


@dataclass(frozen=True)
class Comparison:
    baseline: Baseline
    after: Compilation
    unpatched: Compilation | None = None  # a patched file at the new pin, as upstream has it

    def _is_break(self, error: Diagnostic) -> bool:
        """Where upstream's code is not compiled as its build would, an error in it proves nothing."""
        if error.is_users:
            return True
        if self.unpatched:
            return bool(_new(self.unpatched.errors, [error]))
        was_sound = all(error.is_users for error in self.baseline.compilation.errors)
        return was_sound and not self.after.generated

    @functools.cached_property
    def breaks(self) -> list[Diagnostic]:
        return [error for error in _new(self.baseline.compilation.errors, self.after.errors) if self._is_break(error)]

    @property
    def warnings(self) -> list[Diagnostic]:
        return [each for each in _new(self.baseline.compilation.warnings, self.after.warnings) if each.is_users]

    def _lost_names(self) -> set[str]:
        """After an error a compiler may skip a whole function or class, so these are worth a look."""
        kept = names_in([*self.after.upstream_code.values(), *self.after.system_code])
        lost = names_in(self.baseline.compilation.upstream_code.values()) - kept
        reported = {name for error in self.breaks for name in re.findall(r"\w+", error.message)}
        return lost & names_in(self.after.users_code.values()) - reported

    def gaps(self) -> list[str]:
        """Each reason why this file may break although no new error shows."""
        before, after, gaps = self.baseline.compilation, self.after, []
        known = {error.identity for error in before.errors}
        if lasting := [error for error in after.errors if error.identity in known]:
            missing = {error.stand_in.header for error in lasting if error.stand_in}
            cause = f"{_some(missing)} was not found" if missing else lasting[0]
            count = f"{len(lasting)} error" + "s" * (len(lasting) > 1)
            gaps.append(f"it compiles at neither pin, and {count} at both may hide new ones: {cause}")
            if lost := self._lost_names():
                gaps.append(f"it mentions names that the new pin's headers no longer have: {_some(lost, 10)}")
        if after.generated:
            gaps.append(f"the build generates {_some(after.generated)}, so a stand-in was used")
        if doubts := [error for error in _new(before.errors, after.errors) if not self._is_break(error)]:
            gaps.append(f"upstream's own code has a new error, perhaps for lack of its build's settings: {doubts[0]}")
        if after.copies:
            gaps.append(f"check_flags makes it read {_some(after.copies)} in place of the pinned tree's")
        for name, (place, *_) in after.found.items():
            if name in before.found and before.found[name][0] != place and place in after.upstream_code:
                gaps.append(f"{before.found[name][0]} is now {place}, and your build may need that include folder")
        return gaps
