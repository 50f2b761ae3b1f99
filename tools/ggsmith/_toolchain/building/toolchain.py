"""The compilers that a project's build gets: small scripts that add a variant's flags to the real ones.

A variable such as CFLAGS would not do. Makefiles replace it or are replaced by it, and SCons does not read it.
"""

import os
import platform
import shlex
import shutil
from pathlib import Path

from .. import compilers, extensions, systems, user_flags
from ..cpus import Variant
from ..errors import warn

# Each variable, and the script that it names. CMake would take what stands before a hyphen for a target's prefix.
SCRIPTS = {"CC": "variant_cc", "CXX": "variant_cxx", "NVCC": "variant_nvcc", "SYCLCXX": "variant_icpx"}
FLAG_VARIABLES = ("CPPFLAGS", "CFLAGS", "CXXFLAGS", "NVCCFLAGS", "SYCLFLAGS", "LDFLAGS")

_OWN_FLAGS = {"CC": "CFLAGS", "CXX": "CXXFLAGS", "NVCC": "NVCCFLAGS", "SYCLCXX": "SYCLFLAGS"}
_OWN_FOLDER = {"linux": "$ORIGIN", "macos": "@loader_path"}

_SCRIPT = """\
#!/bin/sh
# {description}
case " $* " in
*" -c "* | *" -dc "* | *" -S "* | *" -E "* | *" -M "* | *" -MM "* | *" -fsyntax-only "*)
    : >{used}
    exec {compiling} ;;
*" -o"*)
    : >{used}
    exec {linking} ;;
esac
exec {asking}
"""


def _given(name: str) -> tuple[str, ...]:
    return user_flags.split(name, os.environ.get(name, ""))


def _located(program: tuple[str, ...]) -> list[str]:
    """The project's build runs in another folder, and with the scripts first on its PATH."""
    return [str(Path(shutil.which(program[0]) or program[0]).absolute()), *program[1:]]


def _stamp(folder: Path, variable: str) -> Path:
    """A script makes this file when it builds something."""
    return folder / f"{variable}.used"


def _line(before: list[str], after: list[str]) -> str:
    return f'{shlex.join(before)} "$@" {shlex.join(after)}'.rstrip()


class Toolchain:
    """Only C is needed. Each other language's compiler takes part if it is named or installed."""

    def __init__(self, target: str | None = None, ccache: bool = False) -> None:
        self.c = compilers.c_compiler(_given("CC"), systems.parse(target) if target else None)
        self.system = self.c.system
        self.is_cross = self.system.name != f"linux-{platform.machine()}"
        self.compilers = {"CC": self.c}
        if _given("CXX") or shutil.which(compilers.cxx_sibling(self.c)[0]):
            self.compilers["CXX"] = compilers.cxx_compiler(_given("CXX"), self.c)
        if not self.is_cross and (_given("NVCC") or (shutil.which("nvcc") and shutil.which("g++"))):
            self.compilers["NVCC"] = compilers.cuda_compiler(_given("NVCC"), (), self.c)
        if not self.is_cross and (_given("SYCLCXX") or shutil.which("icpx")):
            self.compilers["SYCLCXX"] = compilers.sycl_compiler(_given("SYCLCXX"), self.system)
        self._ccache = compilers.require(("ccache",), "program", "Install it, or leave out --ccache.") if ccache else ()
        self._archiver = compilers.archiver(_given("AR"), self.c) if target or _given("AR") else ()
        flags = {name: _given(name) for name in FLAG_VARIABLES}
        for flag in sorted({flag for each in flags.values() for flag in each if user_flags.names_a_cpu(flag)}):
            warn(f"{flag} is ignored, because each variant has its own CPU. Choose among them with `variants`.")
        self.flags = {name: user_flags.without_cpu(*each) for name, each in flags.items() if each}

    def _compiler_script(self, variable: str, variant: Variant, folder: Path, out: Path) -> str:
        """The project's flags follow the variant's, so what it really asks for is what the audit sees."""
        compiler = self.compilers[variable]
        ours = [*extensions.cpu_flags(variant, (compiler.host or compiler).family), f"-ffile-prefix-map={out}=."]
        if compiler.family == "zig":  # unlike the others, it has both by default
            ours += ["-g0", "-fno-sanitize=undefined"]
        user = [*self.flags.get("CPPFLAGS", []), *self.flags.get(_OWN_FLAGS[variable], [])]
        own_folder = _OWN_FOLDER.get(self.system.os)
        run_path, user_linking = [f"-Wl,-rpath,{own_folder}"] if own_folder else [], self.flags.get("LDFLAGS", [])
        if variable == "NVCC":  # which hands its host's flags to a shell
            ours, user = user_flags.to_host(map(shlex.quote, ours)), user_flags.for_nvcc(user)
            run_path, user_linking = user_flags.to_host(map(shlex.quote, run_path)), user_flags.for_nvcc(user_linking)
        command = [*_located(compiler.program), *compiler.target_flags, *["-fsycl"] * (variable == "SYCLCXX"), *ours]
        return _SCRIPT.format(
            description=compiler.description,
            used=shlex.quote(str(_stamp(folder, variable))),
            compiling=_line([*(_located(self._ccache) if self._ccache else []), *command], user),
            linking=_line([*command, *run_path], [*user, *user_linking]),
            asking=_line(command, user),
        )

    def scripts(self, variant: Variant, folder: Path, out: Path) -> dict[str, str]:
        """The names and texts of those for `folder`. The path `out` is kept out of what they compile."""
        texts = {
            SCRIPTS[variable]: self._compiler_script(variable, variant, folder, out) for variable in self.compilers
        }
        if self._archiver:
            for name, words in (("ar", []), ("ranlib", ["s"])):
                texts[name] = f"#!/bin/sh\nexec {_line([*_located(self._archiver), *words], [])}\n"
        return texts

    def used_from(self, folder: Path) -> list[str]:
        """The variables whose scripts in this folder have built something."""
        return [variable for variable in self.compilers if _stamp(folder, variable).exists()]

    @property
    def variables(self) -> dict[str, str]:
        return {variable: SCRIPTS[variable] for variable in self.compilers}
