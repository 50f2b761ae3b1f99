import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import Error, naming_files
from .arguments import listed


def audit(
    path: str | os.PathLike[str],
    variant: str,
    *,
    glibc: str | None = None,
    relocatable: bool = False,
    libraries: str | Sequence[str] | None = None,
    exports: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    """What a binary needs, and under `faults` each way in which it breaks the rules. It is read, never run."""
    from .._audit import binary, report
    from .._toolchain import cpus

    by_name = {each.name: each for each in cpus.VARIANTS}
    if variant not in (*by_name, "native"):
        raise Error(f"{variant!r} is not a variant. Use native, or one of: {', '.join(by_name)}.")
    if glibc is not None and not re.fullmatch(r"\d+(\.\d+)+", glibc):
        raise Error(f"{glibc!r} is not a version of glibc. Give one such as 2.17.")
    cpu = by_name.get(variant) or cpus.find(variant, platform.machine())
    libraries, exports = (None if patterns is None else listed(patterns) for patterns in (libraries, exports))
    try:
        with naming_files():
            return report.audit(Path(path), report.Rules(cpu, cpu.instructions, glibc, relocatable, libraries, exports))
    except binary.UnreadableError as error:
        raise Error(str(error)) from None
