"""Holds one binary to a set of rules."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._toolchain.cpus import Variant
from . import binary, instructions
from .binary import Binary, UnreadableError, version_number

_OWN_FOLDER = ("$ORIGIN", "${ORIGIN}", "@loader_path", "@executable_path")


@dataclass(frozen=True)
class Rules:
    """A rule that is None is not checked. Libraries and exports are shell patterns."""

    variant: Variant
    instructions: set[str] | None
    glibc: str | None = None
    relocatable: bool = False
    libraries: Sequence[str] | None = None
    exports: Sequence[str] | None = None


def _strays(names: list[str], patterns: Sequence[str] | None) -> list[str]:
    return [name for name in names if patterns is not None and not any(fnmatchcase(name, each) for each in patterns)]


def _linking_faults(file: Binary, rules: Rules) -> Iterator[str]:
    if file.glibc and rules.glibc and version_number(file.glibc) > version_number(rules.glibc):
        yield f"needs glibc {file.glibc}, which is newer than {rules.glibc}"
    for path in file.run_paths:
        if rules.relocatable and not path.startswith(_OWN_FOLDER):
            yield f"has the run path {path!r}, which does not move with the file"
    for library in _strays(file.needed, rules.libraries):
        yield f"needs the library {library}"
    for symbol in _strays(file.exports, rules.exports):
        yield f"exports {symbol}"


def audit(path: Path, rules: Rules) -> dict[str, Any]:
    file, variant = binary.read(path), rules.variant
    if file.arch != variant.arch:
        raise UnreadableError(
            f"{path} is for {file.arch or 'another architecture'}, and {variant.name} is a variant of {variant.arch}. "
            "Name a variant of the file's own."
        )
    found = [] if rules.instructions is None else instructions.findings(file, rules.instructions)
    faults = []
    for each in found:
        others = f", and {each.count - 1} more" if each.count > 1 else ""
        faults.append(
            f"{each.function} uses {', '.join(each.features)}, which {variant.name} lacks: "
            f"`{each.instruction}` at {each.address:#x}{others}"
        )
    return {
        "variant": variant.name,
        "functions": list(map(asdict, found)),
        "glibc": file.glibc,
        "run_paths": file.run_paths,
        "needed": file.needed,
        "exports": sorted(set(file.exports)),
        "gpu_code": file.gpu_code,
        "faults": [*faults, *_linking_faults(file, rules)],
    }
