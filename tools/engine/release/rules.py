"""`scons audit`: the rules that our own binaries must meet."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...ggsmith._toolchain.errors import StepError
from .. import engine
from ..engine import Engine
from ..project import Project

if TYPE_CHECKING:
    from ...ggsmith._audit.report import Rules

SYSTEM_LIBRARIES = {
    "linux": ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "ld-linux-*"],
    "windows": ["KERNEL32.dll", "SHELL32.dll", "api-ms-win-crt-*"],
    "macos": ["/usr/lib/libSystem.B.dylib"],
}
SYCL_LIBRARIES = ["libsycl.so.*", "libstdc++.so.6", "libgcc_s.so.1"]


def _rules(project: Project, built: Engine) -> Iterator[tuple[Path, "Rules"]]:
    from ...ggsmith._audit.report import Rules

    system, baseline = project.system, project.baseline
    libraries = SYSTEM_LIBRARIES[system.os]
    exports = {built.library: (baseline, engine.public_functions(project))}
    exports |= {path: (variant, [engine.kernel_table(variant)]) for variant, path in built.modules.items()}
    for path, (variant, names) in exports.items():
        yield path, Rules(variant, variant.checked_instructions, system.glibc, True, libraries, names)

    for backend in built.backends:
        rules = Rules(baseline, baseline.checked_instructions, system.glibc, True, libraries, [backend.table])
        if backend.name == "sycl":  # its runtime decides on glibc, and a build for this machine has that one's path
            rules = replace(rules, glibc=None, relocatable=bool(system.glibc), libraries=libraries + SYCL_LIBRARIES)
        yield backend.library, rules

    # A static program holds every variant, and maybe a C library that picks its own code. Its objects stand for it.
    instructions = None if project.options.static else baseline.checked_instructions
    for path in built.programs:
        own = [built.library.name, f"@rpath/{built.library.name}"]
        yield path, Rules(baseline, instructions, system.glibc, True, [*libraries, *own])
    if system.os != "windows":  # its objects are not in a format that we read, but the DLLs are made of the same ones
        for path, variant in built.objects.items():
            yield path, Rules(variant, variant.checked_instructions)


def audit(project: Project, built: Engine) -> None:
    if not all(map(importlib.util.find_spec, ("capstone", "iced_x86", "lief", "pycxxfilt", "zstandard"))):
        raise StepError("the audit needs ggsmith's own dependencies. Run `pip install '.[release]'`.")
    from ...ggsmith._audit import binary, report

    faults = []
    for path, rules in _rules(project, built):
        try:
            result = report.audit(path, replace(rules, follow=False))  # each library has rules of its own
        except binary.UnreadableError as error:
            raise StepError(str(error)) from None
        faults += [f"{path}: {fault}" for fault in result["faults"]]
        if path not in built.objects:
            facts = {
                "glibc": result["glibc"],
                "run paths": " ".join(result["run_paths"]),
                "needs": " ".join(result["needed"]),
                "exported symbols:": len(result["exports"]),
                "GPU code:": " ".join(result["gpu_code"]),
            }
            print(f"{path} as {result['variant']}: {'; '.join(f'{k} {v}' for k, v in facts.items() if v)}")
    if faults:
        remedy = (
            "Look for the cause in CC, CFLAGS, LDFLAGS and the patches; with none of them set, zig builds a release."
        )
        raise StepError("\n".join([f"the audit failed. {remedy}", *faults]))
    print("The audit passed.")
