"""One run of SCons: its options, compiler, variants and sources, and how they become objects and binaries."""

import functools
import os
import platform
import re
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path

from ..ggsmith._toolchain import compilers, cpus, systems, user_flags, variants
from ..ggsmith._toolchain.compilers import Compiler
from ..ggsmith._toolchain.cpus import Variant
from ..ggsmith._toolchain.errors import stop, warn
from . import debug_files, flags, layout, patches
from .commands import Commands
from .options import Options, listed

SIMDE_HEADER = Path("tests/native/cpu/emulation.h")


def _suffixed(version: str, suffix: str) -> str:
    """In the forms that a wheel's version may have: 0.1.0rc1, 0.1.0.dev2, or with a label, 0.1.0+acme.3."""
    if not suffix:
        return version
    label = r"[a-z0-9]+([._-][a-z0-9]+)*"
    if found := re.fullmatch(rf"[.-]?((a|b|rc|dev|post)[0-9]+(\+{label})?)", suffix):
        return version + "." * (found[2] in ("dev", "post")) + found[1]
    if found := re.fullmatch(rf"[.+-]?({label})", suffix, re.IGNORECASE | re.ASCII):
        return f"{version}+{found[1]}"
    stop(f"version_suffix is {suffix!r}. Give one such as rc1 or acme.3: letters and digits, with `.` or `-` between.")


class Project:
    def __init__(self, options: Options, out: Path, is_release: bool) -> None:
        self.options, self.out = options, out
        self.plain_version: str = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["version"]
        self.version = _suffixed(self.plain_version, options.version_suffix)
        self.compiler = compilers.c_compiler(options.CC, systems.parse(options.target) if options.target else None)
        self.system = self.compiler.system
        self.variants = variants.select(listed(options.variants), self.system.arch)
        self.baseline = cpus.libraries(self.system.arch)[0]
        self._check_options(is_release)
        self.sources, self.origin = patches.stage(options, self.out)
        self.layout = layout.read(self.sources, self.system)
        self.commands = Commands(options, self.out)
        self.objects: dict[Path, Variant] = {}
        self.debug_files: list[Path] = []

    def _check_options(self, is_release: bool) -> None:
        options = self.options
        if options.ccache:
            compilers.require(("ccache",), "program", "Install it, or leave out ccache=1.")
        if options.static and options.sanitize:
            stop("a sanitizer's runtime cannot be linked statically. Leave out static=1 or sanitize=.")
        if is_release and (options.simde or options.sanitize):
            stop("simde= and sanitize= are for tests. Leave them out of a release.")
        if options.debug_files and self.system.os != "linux":
            stop(f"debug_files=1 is for Linux, not for {self.system.name}. Use debug=1.")
        if options.simde and self.system.arch != cpus.X86:
            stop("simde=1 emulates x86 variants only. Run an Arm build under qemu instead.")
        if options.cuda or options.sycl:
            if self.system.name != f"linux-{platform.machine()}":
                stop(
                    f"GPU back ends are built on Linux for the same CPU, not for {self.system.name}. Leave out target=."
                )
            if options.static:
                stop("a static program cannot open a GPU back end. Leave out static=1, or cuda=1 and sycl=1.")
        for flag in filter(user_flags.names_a_cpu, options.CPPFLAGS + options.CFLAGS + options.CXXFLAGS):
            warn(f"{flag} is ignored, because each variant has its own CPU. Choose among them with variants=.")

    def _plain_names(self, compiler: Compiler) -> list[tuple[Path, str]]:
        """What debugging information calls the folders that differ from one machine or build to the next."""
        names = [(Path.cwd(), ".")]
        if self.options.debug_files:
            names += [(self.out / "generated", "build/generated"), (self.sources, str(patches.SOURCES))]
            if compiler.family == "zig":  # it brings the C library's headers
                home = Path(shutil.which(compiler.program[0]) or "").resolve().parent
                names += [(home, "zig"), (Path(os.path.relpath(home)), "zig")]  # it writes either path
        return names

    def compile_as(self, source: Path, name: str, compiler: Compiler, words: list[str]) -> Path:
        """The key leaves out where the sources are, so that a staged copy rebuilds only the files that differ."""
        words = [*compiler.target_flags, *words]
        key = [compiler.fingerprint, words, self.options.debug and source.absolute()]
        if not self.options.debug and compiler.family != "nvcc":
            words = [*words, *(f"-ffile-prefix-map={folder}={name}" for folder, name in self._plain_names(compiler))]
        program = [*["ccache"] * self.options.ccache, *compiler.program]
        includes = [self.sources, self.sources / "include", self.out / "generated"]
        self.commands.compile(self.out / name, source, program, includes, words, key)
        return self.out / name

    def c_flags(self, variant: Variant, exact: bool = True) -> list[str]:
        real = variants.stand_in(variant) if self.options.simde else variant
        words = flags.for_c(self.compiler, self.options, real, exact)
        if real is not variant:
            emulated = (feature for feature in variant.features if feature not in real.features)
            words += [*(f"-DEMULATE_{feature.name.upper()}" for feature in emulated), "-Wno-psabi"]
            words += ["-include", str(SIMDE_HEADER)]
        return words

    def compile(self, source: Path, variant: Variant | None = None, form: str = "", exact: bool = True) -> Path:
        """Compiles C, for the baseline unless a variant is given. `form` is a macro for a second build of a source.
        An archive has no folders, so each object's name is whole."""
        folder = variant.name if variant else "common"
        parts = source.relative_to(self.sources) if source.is_relative_to(self.sources) else source
        name = f"{folder}/{'-'.join([folder, *parts.with_suffix('').parts, *filter(None, [form.lower()])])}.o"
        if self.out / name not in self.objects:
            self.objects[self.out / name] = variant or self.baseline
            has_version = b"GS_VERSION" in source.read_bytes()  # so another version recompiles only these
            macros = [has_version and f'VERSION="{self.version}"', variant and f"VARIANT={variant.name}", form]
            words = [*(f"-DGS_{macro}" for macro in macros if macro), *self.c_flags(variant or self.baseline, exact)]
            self.compile_as(source, name, self.compiler, words)
        return self.out / name

    @property
    def link_flags(self) -> list[str]:
        return flags.for_linking(self.compiler, self.options, self.baseline)

    def link(self, output: Path, inputs: Sequence[Path], own: Sequence[str], *by_products: Path) -> Path:
        """`own` has what this binary needs. It follows the inputs, so that it can name libraries."""

        def command(file: Path, *more: str) -> list[str]:
            start = [*self.compiler.program, *self.compiler.target_flags, *self.link_flags, *more]
            return [*start, "-o", str(file), *map(str, inputs), *own, "-lm"]

        words = command(output, *["-s"] * self.options.debug_files)
        key = [self.compiler.fingerprint, words]
        self.commands.run("link", [output, *by_products], inputs, words, key)
        if self.options.debug_files:
            self.debug_files.append(twin := self.out / "debug" / f"{output.relative_to(self.out)}.debug")
            is_zig = self.compiler.family == "zig"
            scripts = [self.commands.write(twin.with_suffix(".ld"), debug_files.script(inputs))] if is_zig else []
            again = functools.partial(command, twin, *(f"-T{script}" for script in scripts))
            sources = [output, *inputs, *scripts]
            self.commands.step(f"link {twin}", [twin], sources, key, lambda: debug_files.link(output, twin, again))
        return output

    def archive(self, output: Path, objects: Sequence[Path]) -> Path:
        kind = ["--format=darwin"] * (self.system.os == "macos")
        words = [*compilers.archiver(self.options.AR, self.compiler), *kind, "qcsD", str(output), *map(str, objects)]
        self.commands.run("archive", [output], objects, words, words)
        return output

    def symlink(self, library: Path, output: Path) -> Path:
        """To a file beside it."""
        self.commands.step(f"link {output}", [output], [library], library.name, lambda: output.symlink_to(library.name))
        return output

    def copy(self, source: Path, output: Path) -> Path:
        """Everyone may read the copy, whatever the umask of the build was."""

        def work() -> None:
            shutil.copyfile(source, output).chmod(0o755 if os.access(source, os.X_OK) else 0o644)

        self.commands.step(f"copy {output}", [output], [source], None, work)
        return output
