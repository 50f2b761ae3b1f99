import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import Error, naming_files
from .._toolchain import cpus
from .arguments import listed

_EXAMPLE_VERSIONS = {"glibc": "2.17", "GLIBCXX": "3.4.19", "CXXABI": "1.3.7"}


def _variant(name: str) -> cpus.Variant:
    by_name = {each.name: each for each in cpus.VARIANTS}
    if name not in (*by_name, "native"):
        raise Error(f"{name!r} is not a variant. Use native, or one of: {', '.join(by_name)}.")
    return by_name.get(name) or cpus.find(name, platform.machine())


def _limit(library: str, given: str | None) -> str | None:
    """It may be written as the loader's error has it: GLIBCXX_3.4.19."""
    if given is None:
        return None
    if not (found := re.fullmatch(rf"(?:{library.upper()}_)?([0-9]{{1,9}}(\.[0-9]{{1,9}})+)", given)):
        raise Error(f"{given!r} is not a version of {library}. Give one such as {_EXAMPLE_VERSIONS[library]}.")
    return found[1]


def audit(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    variant: str | None = None,
    *,
    glibc: str | None = None,
    glibcxx: str | None = None,
    cxxabi: str | None = None,
    relocatable: bool = False,
    libraries: str | Sequence[str] | None = None,
    exports: str | Sequence[str] | None = None,
    allow: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> dict[str, Any]:
    """What the binaries in some files, folders and archives need, and under `faults` each way in which they break the
    rules. They are read, never run."""
    from .._audit import binary, report

    if not (paths := [Path(each) for each in listed(path)]):
        raise Error("there is nothing to audit. Give a binary, an archive or a folder.")
    cpu = None if variant is None else _variant(variant)
    rules = report.Rules(
        cpu,
        cpu.instructions if cpu else None,
        glibc=_limit("glibc", glibc),
        glibcxx=_limit("GLIBCXX", glibcxx),
        cxxabi=_limit("CXXABI", cxxabi),
        relocatable=relocatable,
        libraries=None if libraries is None else listed(libraries),
        exports=None if exports is None else listed(exports),
        allow=listed(allow),
        skip=listed(skip),
    )
    try:
        with naming_files():
            return report.audit(paths, rules)
    except binary.UnreadableError as error:
        raise Error(str(error)) from None
