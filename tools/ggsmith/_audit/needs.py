"""What a binary needs of the CPU, once the code that asks the CPU first is left out."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import pycxxfilt

from .._toolchain import cpus
from .instructions import Use, unmet
from .loading import File
from .packages import matches

_LONGEST_SYMBOL = 4096  # that is demangled
_INSTRUCTIONS = {variant.name: variant.instructions for variant in cpus.VARIANTS}
_CPUS = sorted((variant for variant in cpus.VARIANTS if variant.year), key=lambda variant: variant.year or 0)


@functools.lru_cache(maxsize=1 << 16)
def demangled(symbol: str) -> str:
    if not (symbol.startswith(("_Z", "_R", "?")) and symbol.isascii() and len(symbol) <= _LONGEST_SYMBOL):
        return symbol
    try:
        return pycxxfilt.demangle(symbol) or symbol
    except ValueError:  # it only starts as a mangled name does
        return symbol


def _spellings(symbol: str) -> set[str]:
    """Also without its parameters, and without the suffix of a part or a clone, such as `.cold` or `.isra.0`."""
    plain = symbol.partition(".")[0]
    whole = demangled(plain)
    return {symbol, demangled(symbol), plain, whole, re.sub(r"(?<=[\w>])\(.*", "", whole, count=1)}


class Needs:
    def __init__(self, file: File, allow: Sequence[str]) -> None:
        self.file = file
        for_file = matches(file.place.name, allow)
        by_function = {
            function: for_file + [each for each in allow if any(_is_match(name, each) for name in _spellings(function))]
            for function in {use.function for use in file.uses if allow}
        }
        self.matched_patterns = {*for_file, *(each for patterns in by_function.values() for each in patterns)}
        self.allowed_functions = sum(map(bool, by_function.values()))
        self._uses = [use for use in file.uses if not by_function.get(use.function)]
        self.level = None if for_file else file.binary.level

        features = {need for use in self._uses for need in use.needs}
        features |= cpus.LEVELS[self.level].instructions if self.level else set()
        of_its_arch = (variant.name for variant in cpus.VARIANTS if variant.arch == file.binary.arch)
        self.runs_on = {name for name in of_its_arch if not unmet(features, _INSTRUCTIONS[name])}

    def lacking(self, instructions: set[str] | None) -> Iterator[tuple[Use, frozenset[str]]]:
        """The uses that need more than these instructions, or than the baseline's, each with what is missing."""
        return ((use, missing) for use in self._uses if (missing := unmet(use.needs, instructions or set())))

    def functions(self, instructions: set[str] | None) -> list[dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for use, missing in self.lacking(instructions):
            names = {"function": use.function, "demangled": demangled(use.function), "file": self.file.place.name}
            first = {"address": use.address, "instruction": use.instruction, "count": 0, "features": []}
            function = found.setdefault(use.function, names | first)
            function["count"] += use.count
            function["features"] = sorted({*function["features"], *missing})
        return list(found.values())


def _is_match(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)  # a name that is copied from a report may hold brackets


def summary(all_needs: Sequence[Needs]) -> dict[str, Any]:
    """The CPUs that run all of these files, and the lowest level of x86-64 that does."""
    names = set.intersection(*(each.runs_on for each in all_needs))
    running = [variant.name for variant in _CPUS if variant.name in names]
    levels = [variant.march for variant in (cpus.X64, *cpus.LEVELS.values()) if variant.name in names]
    return {"oldest": next(iter(running), None), "level": next(iter(levels), None), "runs_on": running}


def _first_with(feature: str) -> str | None:
    return next((variant.name for variant in _CPUS if not unmet([feature], _INSTRUCTIONS[variant.name])), None)


def by_feature(all_needs: Sequence[Needs], instructions: set[str] | None) -> list[dict[str, Any]]:
    """The most used first, each with the function that uses it most."""
    counts: dict[str, Counter[tuple[str, str]]] = {}
    for each in all_needs:
        for use, missing in each.lacking(instructions):
            for feature in missing:
                counts.setdefault(feature, Counter())[each.file.place.name, use.function] += use.count
    rows = []
    for feature, users in sorted(counts.items(), key=lambda item: (-item[1].total(), item[0])):
        (file, function), _ = users.most_common(1)[0]
        rows.append(
            {
                "feature": feature,
                "since": _first_with(feature),
                "count": users.total(),
                "functions": len(users),
                "most_in": {"file": file, "function": demangled(function)},
            }
        )
    return rows
