"""Builds the engine. `bin/`, `lib/` and `include/` in the build folder form a tree that can be moved anywhere."""

import re
from dataclasses import dataclass
from pathlib import Path

from SCons.Script import GetOption

from ..ggsmith._toolchain import cpus, variants
from ..ggsmith._toolchain.cpus import Variant
from . import backends, consumers, flags, model_table
from .backends import Backend
from .project import Project

# The number changes only if a program that was linked with an earlier library would break.
_VERSIONED_NAMES = {"linux": "libggsmith.so.1", "macos": "libggsmith.1.dylib"}

# How a run path starts from the program's folder. Windows has none, and keeps its libraries in bin/.
_OWN_FOLDER = {"linux": "$ORIGIN", "macos": "@loader_path"}


@dataclass(frozen=True)
class Engine:
    library: Path
    links: dict[Path, Path]  # the library's name without a number, for the linker and for older programs
    modules: dict[Variant, Path]
    backends: list[Backend]
    programs: list[Path]
    archive: Path
    objects: dict[Path, Variant]  # all that the binaries are made of
    link_name: Path  # what a program links with: the library, or on Windows its import library
    files: list[Path]  # the whole tree
    debug_files: list[Path]

    @property
    def opened(self) -> list[Path]:
        """What the library opens from its own folder."""
        return [*self.modules.values(), *(each.library for each in self.backends)]


def _library_path(project: Project, name: str) -> Path:
    return project.out / project.system.library_folder / f"lib{name}{project.system.library_suffix}"


def public_functions(project: Project) -> list[str]:
    header = (project.sources / "include/ggsmith.h").read_text("utf-8")
    return re.findall(r"^GS_API .*?(\w+)\(", header, re.MULTILINE)


def kernel_table(variant: Variant) -> str:
    return f"gs_kernels_{variant.name}"


def _shared(project: Project, path: Path, objects: list[Path], exports: list[str], libraries: list[str]) -> Path:
    """Returns what a program links with. Elsewhere visibility decides the exports, but Windows needs a list."""
    if project.system.os != "windows":
        name = f"-soname,{path.name}" if project.system.os == "linux" else f"-install_name,@rpath/{path.name}"
        return project.link(path, objects, ["-shared", f"-Wl,{name}", *libraries])
    listing = project.commands.write(project.out / f"generated/{path.stem}.def", "\n".join(["EXPORTS", *exports, ""]))
    stubs = project.out / ("lib" if path.stem == "libggsmith" else "generated") / f"{path.name}.a"
    project.link(path, [*objects, listing], ["-shared", f"-Wl,--out-implib,{stubs}"], stubs)
    return stubs


def dynamic_loading(project: Project) -> list[str]:
    return ["-ldl"] * (project.system.os == "linux")


def library_objects(project: Project, static: bool = False) -> list[Path]:
    def is_named(source: Path, *names: str) -> bool:
        return static and any(source.match(name) for name in names)

    return [
        project.compile(source, form="STATIC" * is_named(source, "runtime/variants.c", "runtime/devices/devices.c"))
        for source in project.layout.library
        if not is_named(source, "base/*/libraries.c")
    ]


def _kernel_objects(project: Project, variant: Variant) -> list[Path]:
    kernels = project.layout.kernels
    return [project.compile(source, variant, exact=source.stem.startswith("quantize")) for source in kernels]


def _modules(project: Project) -> dict[Variant, Path]:
    """Builds each chosen variant in its own folder, and leaves exactly those beside the library."""
    modules = {}
    for variant in cpus.libraries(project.system.arch):
        path = _library_path(project, f"ggsmith-{variant.name}")
        if variant in project.variants:
            formats = [project.compile(project.sources / f"format/{name}.c") for name in ("blocks", "codebooks")]
            objects = [*_kernel_objects(project, variant), *formats]
            _shared(project, project.out / variant.name / path.name, objects, [kernel_table(variant)], [])
            modules[variant] = project.copy(project.out / variant.name / path.name, path)
        elif not GetOption("no_exec"):  # one left from an earlier build may not fit today's library
            path.unlink(missing_ok=True)
    return modules


def client(
    project: Project, path: str, sources: list[Path], link_name: Path, archive: Path, libraries: str = "../lib"
) -> Path:
    """A program that uses only the public library. `libraries` leads from its folder to the library's."""
    output, objects = project.out / f"{path}{project.system.program_suffix}", list(map(project.compile, sources))
    if project.options.static:  # zig has no static glibc, and the other systems no static C library at all
        has_static_libc = project.system.os == "linux" and project.compiler.family != "zig"
        return project.link(output, [*objects, archive], ["-static"] * has_static_libc)
    own = ["-pie"] * flags.is_hardened(project.compiler, project.options)
    if origin := _OWN_FOLDER.get(project.system.os):
        own += [f"-Wl,-rpath,{origin}/{libraries}"]
    return project.link(output, [*objects, link_name], own)


def programs(project: Project, folder: str, link_name: Path, archive: Path, libraries: str = "../lib") -> list[Path]:
    return [
        client(project, f"{folder}/ggsmith-{name}", sources, link_name, archive, libraries)
        for name, sources in project.layout.programs.items()
    ]


def build(project: Project) -> Engine:
    table = variants.loader_table(project.system, project.variants, project.options.simde)
    project.commands.write(project.out / "generated/variant_table.h", table)
    project.commands.write(project.out / "generated/model_table.h", model_table.header(project.sources))

    plain = _library_path(project, "ggsmith")
    library = plain.with_name(_VERSIONED_NAMES.get(project.system.os, plain.name))
    link_name = _shared(project, library, library_objects(project), public_functions(project), dynamic_loading(project))
    links = {project.symlink(library, plain): library} if library != plain else {}
    modules, gpus = _modules(project), backends.build(project)

    members = library_objects(project, static=True)
    members += [each for variant in project.variants for each in _kernel_objects(project, variant)]
    archive = project.archive(project.out / "lib/libggsmith.a", members)

    made = programs(project, "bin", link_name, archive)
    for path in set() if GetOption("no_exec") else set(project.out.glob("bin/ggsmith-*")) - set(made):
        path.unlink()  # an earlier build's patch added it
    header = project.copy(project.sources / "include/ggsmith.h", project.out / "include/ggsmith.h")
    opened = [*modules.values(), *(each.library for each in gpus)]
    files = {library, *links, link_name, *opened, *made, archive, header}
    places = {path: path.relative_to(project.out) for path in files}
    texts = consumers.describe(project, places[library], places[link_name], places[archive], opened)
    files |= {project.commands.write(project.out / place, text) for place, text in texts.items()}
    objects, debug_files = dict(project.objects), list(project.debug_files)  # before the tests' programs add theirs
    return Engine(library, links, modules, gpus, made, archive, objects, link_name, sorted(files), debug_files)
