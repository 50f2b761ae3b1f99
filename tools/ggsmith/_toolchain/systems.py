"""The systems that the engine is built for."""

import re
from dataclasses import dataclass, replace

from .cpus import ARM, X86
from .errors import stop


@dataclass(frozen=True)
class System:
    name: str  # as in a release's file name
    arch: str
    triple: str  # zig's
    tested: str  # what the project's own tests do with a build
    glibc: str | None = None  # the oldest that a build must run on; None leaves that to the compiler
    library_suffix: str = ".so"
    program_suffix: str = ""

    @property
    def os(self) -> str:
        return self.name.partition("-")[0]

    @property
    def library_folder(self) -> str:
        return "bin" if self.os == "windows" else "lib"  # Windows looks for a DLL beside the program


SYSTEMS = (
    System("linux-x86_64", X86, "x86_64-linux-gnu", "run on hardware and under qemu", "2.17"),
    System("linux-aarch64", ARM, "aarch64-linux-gnu", "run under qemu only", "2.17"),
    System("windows-x86_64", X86, "x86_64-windows-gnu", "run under Wine only", None, ".dll", ".exe"),
    System("macos-arm64", ARM, "aarch64-macos", "compiled only: never run", None, ".dylib"),
)

_SYNONYMS = {"arm64": ARM, "amd64": X86, "darwin": "macos", "mingw32": "windows"}
_FILLERS = {"gnu", "unknown", "pc", "apple", "w64", "none"}


def find(os: str, arch: str) -> System | None:
    return next((system for system in SYSTEMS if (system.os, system.arch) == (os, arch)), None)


def parse(target: str) -> System:
    """Takes a system's name or a compiler's triple. Either may end in a glibc version, as in x86_64-linux-gnu.2.28."""
    name, _, glibc = target.lower().partition(".")
    words = {_SYNONYMS.get(word, word) for word in name.split("-")} - _FILLERS
    for system in SYSTEMS:
        if words == {system.os, system.arch} and (not glibc or (system.glibc and re.fullmatch(r"2\.\d+", glibc))):
            return replace(system, glibc=glibc or system.glibc)
    stop(f"{target!r} is not a target. Use one of: {', '.join(system.name for system in SYSTEMS)}.")
