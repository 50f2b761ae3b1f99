"""Holds the binaries of a package to a set of rules."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._toolchain import cpus
from .._toolchain.cpus import Variant
from . import needs
from .binary import version_number
from .loading import OWN_FOLDER, File
from .needs import Needs
from .survey import Survey

_VERSIONS = {"glibc": "glibc", "glibcxx": "GLIBCXX", "cxxabi": "CXXABI"}  # each rule, and its name in a fault


@dataclass(frozen=True)
class Rules:
    """A rule that is None is not checked. The lists hold shell patterns."""

    variant: Variant | None
    instructions: set[str] | None  # those of the variant that count
    glibc: str | None = None
    relocatable: bool = False
    libraries: Sequence[str] | None = None
    exports: Sequence[str] | None = None
    glibcxx: str | None = None
    cxxabi: str | None = None
    allow: Sequence[str] = ()  # functions and files that run only after the CPU was asked
    skip: Sequence[str] = ()  # files
    follow: bool = True  # run paths, to the libraries that are shipped


def _strays(names: list[str], patterns: Sequence[str] | None) -> list[str]:
    return [name for name in names if patterns is not None and not any(fnmatchcase(name, each) for each in patterns)]


def _version(file: File, rule: str) -> str | None:
    """What the file asks of the system. A package that brings its own libstdc++ asks for none of that one's."""
    brings_its_own = rule != "glibc" and any(re.match(r"libstdc\+\+[.-]", name) for name in file.loads)
    return None if brings_its_own else file.binary.versions.get(rule.upper())


def _from_outside(file: File) -> list[str]:
    """The needed libraries that are not in what was given."""
    return [name for name in file.binary.needed if not (name in file.loads and file.loads[name].is_given)]


def _linking_faults(survey: Survey, rules: Rules) -> Iterator[tuple[File, str]]:
    """Kind by kind, so that thousands of exports come after all else."""
    for rule, label in _VERSIONS.items():
        for file in survey.files:
            needed, limit = _version(file, rule), getattr(rules, rule)
            if needed and limit and version_number(needed) > version_number(limit):
                yield file, f"needs {label} {needed}, which is newer than {limit}"
    shipped = {posixpath.basename(file.place.path) for file in survey.files} | survey.walk.link_names
    for file in survey.files if rules.relocatable else []:
        for path in file.binary.run_paths:
            if not path.startswith(OWN_FOLDER):
                yield file, f"has the run path {path!r}, which does not move with the file"
        for library in file.binary.needed if rules.follow and not file.binary.is_windows else []:
            if library not in file.loads and posixpath.basename(library) in shipped:
                yield file, f"has no run path that leads to {library}, which is shipped with it"
    for file in survey.files:
        for library in _strays(_from_outside(file), rules.libraries):
            yield file, f"needs the library {library}"
    for file in survey.files:
        for symbol in _strays(file.binary.exports, rules.exports if file.is_given else None):
            yield file, f"exports {symbol}"


def _instruction_fault(function: dict[str, Any], variant: Variant) -> str:
    others = f", and {function['count'] - 1} more" if function["count"] > 1 else ""
    return (
        f"{function['demangled']} uses {', '.join(function['features'])}, which {variant.name} lacks: "
        f"`{function['instruction']}` at {function['address']:#x}{others}"
    )


def _cpu_faults(all_needs: list[Needs], rules: Rules) -> Iterator[tuple[File, str]]:
    variant = rules.variant
    for each in all_needs:
        if not variant and not each.runs_on:
            remedy = "If it asks the CPU first, name that code with --allow"
            yield each.file, f"uses a set of instructions that no variant has. {remedy}"
        if variant and each.level and not cpus.LEVELS[each.level].instructions <= variant.instructions:
            yield each.file, f"has an ELF note that demands {cpus.LEVELS[each.level].name}, which {variant.name} lacks"


def _newest(versions: Iterable[str | None]) -> str | None:
    return max(filter(None, versions), key=version_number, default=None)


def _joined(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _file_facts(each: Needs) -> dict[str, Any]:
    file = each.file
    return {
        "file": file.place.name,
        "arch": file.binary.arch,
        "oldest": needs.summary([each])["oldest"],
        **{rule: _version(file, rule) for rule in _VERSIONS},
        "run_paths": file.binary.run_paths,
        "needed": file.binary.needed,
        "loads": {name: library.place.name for name, library in file.loads.items()},
        "gpu_code": file.binary.gpu_code,
    }


def audit(paths: Path | Sequence[Path], rules: Rules) -> dict[str, Any]:
    paths = [paths] if isinstance(paths, Path) else paths
    survey, variant = Survey(paths, rules.variant, rules.skip, rules.follow), rules.variant
    all_needs = [Needs(file, rules.allow) for file in survey.files]
    counted = [] if variant and rules.instructions is None else all_needs
    functions = [(each.file, function) for each in counted for function in each.functions(rules.instructions)]

    faults = [(file, _instruction_fault(function, variant)) for file, function in functions] if variant else []
    faults += [*_cpu_faults(counted, rules), *_linking_faults(survey, rules)]
    sentences = [
        text if file.place.is_named and len(paths) == 1 else f"{file.place.name}: {text}" for file, text in faults
    ]
    first_other = len(functions) if variant else 0
    sentences[first_other:first_other] = survey.walk.faults

    matched = {pattern for each in all_needs for pattern in each.matched_patterns}
    unused = [
        f"{each!r} in the allow list matches nothing that needs it." for each in rules.allow if each not in matched
    ]
    given = [file for file in survey.files if file.is_given]
    return {
        "variant": variant and variant.name,
        **needs.summary(all_needs),
        "architectures": {
            arch: needs.summary([each for each in all_needs if each.file.binary.arch == arch])
            for arch in dict.fromkeys(file.binary.arch for file in survey.files)
        },
        "features": needs.by_feature(counted, rules.instructions),
        "functions": [function for _, function in functions],
        "allowed": sum(each.allowed_functions for each in all_needs),
        **{rule: _newest(_version(file, rule) for file in survey.files) for rule in _VERSIONS},
        "run_paths": _joined(file.binary.run_paths for file in given),
        "needed": _joined(map(_from_outside, given)),
        "exports": sorted({name for file in given for name in file.binary.exports}),
        "gpu_code": _joined(file.binary.gpu_code for file in survey.files),
        "files": list(map(_file_facts, all_needs)),
        "notes": unused + survey.walk.notes,
        "faults": sentences,
    }
