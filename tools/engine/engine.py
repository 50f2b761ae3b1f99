"""Builds the engine. `bin/`, `lib/` and `include/` in the build folder form a tree that can be moved anywhere."""

import re
from dataclasses import dataclass
from pathlib import Path

from SCons.Script import GetOption

from ..ggsmith._toolchain import cpus, variants
from ..ggsmith._toolchain.cpus import Variant
from ..ggsmith._toolchain.errors import stop
from . import backends, consumers, model_table
from .backends import Backend
from .project import Project

LIBRARY_FOLDERS = ("format", "tokens", "pictures", "plan", "model", "runtime")  # each with all that is below it

# The run path that leads from bin/ to lib/. Windows has none, and keeps its libraries in bin/.
_RUN_PATHS = {"linux": "$ORIGIN/../lib", "macos": "@loader_path/../lib"}


@dataclass(frozen=True)
class Engine:
    library: Path
    modules: dict[Variant, Path]
    backends: list[Backend]
    programs: list[Path]
    archive: Path
    objects: dict[Path, Variant]  # all that the binaries are made of
    link_name: Path  # what a program links with: the library, or on Windows its import library
    files: list[Path]  # the whole tree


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
    system_folder = "windows" if project.system.os == "windows" else "posix"
    patterns = ["base/*.c", f"base/{system_folder}/*.c", *(f"{folder}/**/*.c" for folder in LIBRARY_FOLDERS)]
    left_out = {"reference", "libraries"} if static else {"reference"}
    return [
        project.compile(source, form="STATIC" if static and source.stem in ("variants", "devices") else "")
        for pattern in patterns
        for source in sorted(project.sources.glob(pattern))
        if source.stem not in left_out
    ]


def _kernel_objects(project: Project, variant: Variant) -> list[Path]:
    sources = sorted(project.sources.glob("cpu/*.c"))
    return [project.compile(source, variant, exact=source.stem == "quantize") for source in sources]


def _modules(project: Project) -> dict[Variant, Path]:
    """Builds each chosen variant in its own folder, and leaves exactly those beside the library."""
    modules = {}
    for variant in cpus.libraries(project.system.arch):
        path = _library_path(project, f"ggsmith-{variant.name}")
        if variant in project.variants:
            objects = [*_kernel_objects(project, variant), project.compile(project.sources / "format/blocks.c")]
            _shared(project, project.out / variant.name / path.name, objects, [kernel_table(variant)], [])
            modules[variant] = project.copy(project.out / variant.name / path.name, path)
        elif not GetOption("no_exec"):  # one left from an earlier build may not fit today's library
            path.unlink(missing_ok=True)
    return modules


def client(project: Project, path: str, sources: list[Path], link_name: Path, archive: Path) -> Path:
    """A program that uses only the public library."""
    output, objects = project.out / f"{path}{project.system.program_suffix}", list(map(project.compile, sources))
    if project.options.static:  # zig has no static glibc, and the other systems no static C library at all
        has_static_libc = project.system.os == "linux" and project.compiler.family != "zig"
        return project.link(output, [*objects, archive], ["-static"] * has_static_libc)
    run_path = _RUN_PATHS.get(project.system.os)
    return project.link(output, [*objects, link_name], [f"-Wl,-rpath,{run_path}"] if run_path else [])


def build(project: Project) -> Engine:
    table = variants.loader_table(project.system, project.variants, project.options.simde)
    project.commands.write(project.out / "generated/variant_table.h", table)
    project.commands.write(project.out / "generated/model_table.h", model_table.header(project.sources))

    library = _library_path(project, "ggsmith")
    link_name = _shared(project, library, library_objects(project), public_functions(project), dynamic_loading(project))
    modules, gpus = _modules(project), backends.build(project)

    members = library_objects(project, static=True)
    members += [each for variant in project.variants for each in _kernel_objects(project, variant)]
    archive = project.archive(project.out / "lib/libggsmith.a", members)

    apps = project.sources / "apps"
    programs = [
        client(project, f"bin/ggsmith-{name}", [apps / f"{name}.c", apps / "options.c"], link_name, archive)
        for name in ("run", "bench")
    ]
    header = project.copy(project.sources / "include/ggsmith.h", project.out / "include/ggsmith.h")
    files = {library, link_name, *modules.values(), *(each.library for each in gpus), *programs, archive, header}
    files |= set(consumers.describe(project, library, link_name, archive))
    return Engine(library, modules, gpus, programs, archive, dict(project.objects), link_name, sorted(files))


def install(project: Project, built: Engine) -> list[Path]:
    prefix = Path(project.options.PREFIX).expanduser().absolute()
    root = Path(project.options.DESTDIR or "/").expanduser() / prefix.relative_to("/")
    if root.resolve() == project.out.resolve():
        stop(f"{root} is the build folder. Give another PREFIX.")
    return [project.copy(path, root / path.relative_to(project.out)) for path in built.files]
