"""Finds compilers, and asks each what it is and what it builds for."""

import hashlib
import importlib.util
import platform
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from . import systems
from .cpus import ARM, X86
from .errors import stop
from .systems import System

OLDEST = {"gcc": 11, "clang": 14, "icx": 14, "zig": 17}  # all but gcc by the version of the clang inside
_CXX_SIBLINGS = {"gcc": "g++", "clang": "clang++", "icx": "icpx", "cc": "c++"}
_SYSTEM_MACROS = {"__linux__": "linux", "_WIN32": "windows", "__APPLE__": "macos"}


@dataclass(frozen=True)
class Compiler:
    program: tuple[str, ...]
    target_flags: tuple[str, ...]
    family: str
    major: int
    description: str
    system: System
    fingerprint: str  # of its predefined macros, with the C library's: what else decides an object's bytes
    host: "Compiler | None" = None  # of nvcc


def _zig() -> tuple[str, ...]:
    package = importlib.util.find_spec("ziglang")
    if package and package.origin:
        return str(Path(package.origin).with_name("zig")), "cc"
    if program := shutil.which("zig"):
        return program, "cc"
    stop("zig builds releases and other targets, and it was not found. Run `pip install ziglang`, or give CC=.")


def _is_zig(program: tuple[str, ...]) -> bool:
    return any(Path(word).name in ("zig", "ziglang", "python-zig") for word in program)


def require(program: tuple[str, ...], what: str, remedy: str) -> tuple[str, ...]:
    if not shutil.which(program[0]):
        stop(f"the {what} {program[0]!r} was not found. {remedy}")
    return program


def _macros(command: list[str], language: str, variable: str) -> dict[str, str]:
    probe = [*command, "-x", language, "-dM", "-E", "-"]
    result = subprocess.run(probe, input="#include <limits.h>\n", capture_output=True, text=True, errors="replace")
    if result.returncode or "#define __GNUC__ " not in result.stdout:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), "it is not one that we know")
        stop(f"`{shlex.join(command)}` does not work as a compiler: {cause}. Set {variable} to gcc, clang, icx or zig.")
    definitions = (line.removeprefix("#define ").partition(" ") for line in result.stdout.splitlines())
    return {name: value for name, _, value in definitions}


def _family(program: tuple[str, ...], macros: dict[str, str]) -> str:
    if _is_zig(program):
        return "zig"
    if "__clang__" not in macros:
        return "gcc"
    return "icx" if "__INTEL_LLVM_COMPILER" in macros else "clang"


def _identify(program: tuple[str, ...], wanted: System | None, language: str, variable: str) -> Compiler:
    flags: tuple[str, ...] = ()
    if _is_zig(program):  # without a target, zig would use every feature of this machine
        wanted = wanted or systems.parse(f"linux-{platform.machine()}")
        flags = ("-target", ".".join(filter(None, (wanted.triple, wanted.glibc))))
    macros = _macros([*program, *flags], language, variable)
    if wanted and not flags and "__clang__" in macros:
        flags = (f"--target={wanted.triple}",)
        macros = _macros([*program, *flags], language, variable)

    arch = next((arch for arch in (X86, ARM) if f"__{arch}__" in macros), "")
    system = systems.find(next((os for macro, os in _SYSTEM_MACROS.items() if macro in macros), ""), arch)
    if not system or (wanted and wanted.name != system.name):
        needed = wanted.name if wanted else f"any of {', '.join(each.name for each in systems.SYSTEMS)}"
        stop(f"{shlex.join(program)} does not build for {needed}. Unset {variable} to use zig, or name one that does.")

    family = _family(program, macros)
    major = int(macros["__GNUC__" if family == "gcc" else "__clang_major__"])
    description = f"{family}: {macros['__VERSION__'].strip(chr(34))}"
    if major < OLDEST[family]:
        stop(f"{description} is too old. Set {variable} to gcc {OLDEST['gcc']} or clang {OLDEST['clang']}, or later.")
    fingerprint = hashlib.sha256(repr(sorted(macros.items())).encode()).hexdigest()
    return Compiler(program, flags, family, major, description, wanted or replace(system, glibc=None), fingerprint)


def c_compiler(given: tuple[str, ...], wanted: System | None) -> Compiler:
    program = _zig() if given in (("zig",), ("zig", "cc")) or (wanted and not given) else given or ("cc",)
    return _identify(require(program, "C compiler", "Install gcc or clang, or name one with CC=."), wanted, "c", "CC")


def cxx_sibling(c: Compiler) -> tuple[str, ...]:
    """That of aarch64-linux-gnu-gcc-12 is aarch64-linux-gnu-g++-12, and that of `zig cc` is `zig c++`."""

    def sibling(word: str) -> str:
        folder, slash, name = word.rpartition("/")
        return folder + slash + "-".join(_CXX_SIBLINGS.get(part, part) for part in name.split("-"))

    return tuple(map(sibling, c.program))


def cxx_compiler(given: tuple[str, ...], c: Compiler) -> Compiler:
    program = require(given or cxx_sibling(c), "C++ compiler", "Install g++, or name one with CXX=.")
    return _identify(program, c.system, "c++", "CXX")


def cuda_compiler(given: tuple[str, ...], given_host: tuple[str, ...], c: Compiler) -> Compiler:
    program = require(given or ("nvcc",), "CUDA compiler", "Install the CUDA toolkit, or name its nvcc with NVCC=.")
    host = cxx_compiler(given_host or (("g++",) if c.family in ("zig", "icx") else ()), c)  # nvcc drives neither
    version = subprocess.run([*program, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"V([\d.]+)", version)
    description = f"nvcc: {release and release[1]}, with {host.description}"
    flags = ("-ccbin", host.program[-1])
    return Compiler(program, flags, "nvcc", 0, description, host.system, host.fingerprint + version, host)


def sycl_compiler(given: tuple[str, ...], system: System) -> Compiler:
    remedy = "Install Intel's oneAPI DPC++ compiler, or name its icpx with SYCLCXX=."
    return _identify(require(given or ("icpx",), "SYCL compiler", remedy), system, "c++", "SYCLCXX")


def archiver(given: tuple[str, ...], c: Compiler) -> tuple[str, ...]:
    if not given and c.family == "zig":
        return *c.program[:-1], "ar"
    query = [*c.program, *c.target_flags, "-print-prog-name=ar"]
    program = given or (subprocess.run(query, capture_output=True, text=True).stdout.strip() or "ar",)
    return require(program, "archiver", "Install binutils, or name one with AR=.")
