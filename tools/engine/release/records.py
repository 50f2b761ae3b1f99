"""What a package says of itself: its manifest, and its bill of materials."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...ggsmith._toolchain import archives, provenance, sbom
from ...ggsmith._toolchain.compilers import Compiler
from ...ggsmith._toolchain.sbom import Component
from ..engine import Engine
from ..project import Project

_C_LIBRARIES = {"linux": "glibc", "windows": "Universal C Runtime", "macos": "libSystem"}


def origins(project: Project) -> dict[str, Any]:
    outputs = [project.out, Path(project.options.dist_dir)]
    source = provenance.source_record(project.origin, Path(), outputs)
    return provenance.checkout_record(Path(), outputs) | {"sources": {project.origin.name: source}}


def manifest(project: Project, built: Engine, files: Mapping[str, Path]) -> dict[str, Any]:
    origin = origins(project)
    return {
        "version": project.version,
        **origin,
        "target": project.system.name,
        "tested": project.system.tested,
        "glibc": project.system.glibc,
        "compilers": {"c": " ".join([project.compiler.description, *project.compiler.target_flags])},
        "flags": {"c": shlex.join(project.c_flags(project.baseline)), "link": shlex.join(project.link_flags)},
        "variants": {each.name: shlex.join(project.c_flags(each, exact=False)) for each in project.variants},
        "backends": {
            each.name: {
                "compiler": each.compiler.description,
                "flags": shlex.join(each.flags),
                "gpu_code": each.gpu_code,
            }
            for each in built.backends
        },
        "patches": origin["sources"][project.origin.name]["patches"],
        "files": {name: archives.digest(path) for name, path in files.items()},
    }


def _of_compiler(compiler: Compiler, name: str, relationship: str) -> Component:
    return Component(name, relationship, compiler.description.partition(": ")[2])


def _components(project: Project, built: Engine) -> Iterator[Component]:
    """Beside the sources: what made the binaries, what was linked into them, and what they load."""
    compiler, system = project.compiler, project.system
    for each in (compiler, *(backend.compiler for backend in built.backends)):
        yield _of_compiler(each, each.family, "BUILD_TOOL_OF")
    yield _of_compiler(compiler, f"{compiler.family} runtime", "STATIC_LINK")
    if system.os == "windows":
        yield Component("mingw-w64", "STATIC_LINK")
    is_static = project.options.static and system.os == "linux" and compiler.family != "zig"
    note = system.glibc and f"{system.glibc} or later."
    yield Component(_C_LIBRARIES[system.os], "STATIC_LINK" if is_static else "DYNAMIC_LINK", note=note)
    for backend in built.backends:
        name, relationship = {"cuda": ("CUDA runtime", "STATIC_LINK"), "sycl": ("SYCL runtime", "DYNAMIC_LINK")}[
            backend.name
        ]
        yield _of_compiler(backend.compiler, name, relationship)


def write_sbom(project: Project, built: Engine) -> Path:
    origin, path = origins(project), project.out / sbom.FILE_NAME
    product = sbom.product("ggsmith", project.version, origin, "MIT")
    components = [*sbom.of_sources(origin["sources"]), *_components(project, built)]
    path.write_text(sbom.document(f"ggsmith-{project.version}-{project.system.name}", product, components), "utf-8")
    return path
