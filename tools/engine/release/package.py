"""`scons release`: audits the engine, and then writes its archive, its wheel and their checksums, or none of them."""

import hashlib
import json
import shlex
import tempfile
from pathlib import Path
from typing import Any

from ...ggsmith._toolchain import archives
from ..engine import Engine
from ..project import Project
from . import rules, wheel

CHECKSUMS = "SHA256SUMS"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _manifest(project: Project, built: Engine, files: dict[str, Path]) -> dict[str, Any]:
    return {
        "version": project.version,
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
        "patches": [{"name": patch.name, "sha256": _digest(patch)} for patch in project.patches],
        "files": {name: _digest(path) for name, path in files.items()},
    }


def _write_archive(project: Project, built: Engine, folder: Path) -> None:
    files = {path.relative_to(project.out).as_posix(): path for path in built.files}
    (manifest := project.out / "generated/manifest.json").write_text(
        json.dumps(_manifest(project, built, files), indent=1) + "\n"
    )
    top = f"ggsmith-{project.version}-{project.system.name}"
    entries = {f"{top}/{name}": path for name, path in (files | {manifest.name: manifest}).items()}
    if project.system.os == "windows":
        archives.write_zip(folder / f"{top}.zip", entries)
    else:
        archives.write_tar(folder / f"{top}.tar.gz", entries)


def release(project: Project, built: Engine) -> None:
    rules.audit(project, built)
    (dist := Path(project.options.dist_dir)).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=dist, prefix=".partial-") as name:
        folder = Path(name)
        _write_archive(project, built, folder)
        if project.system.os == "linux":
            wheel.build(project, folder)
        # Each target is a run of its own, so the list also covers what the others left.
        packages = {path.name: path for each in (dist, folder) for path in each.glob("ggsmith-*") if path.is_file()}
        (folder / CHECKSUMS).write_text("".join(f"{_digest(packages[name])}  {name}\n" for name in sorted(packages)))
        for path in sorted(folder.iterdir(), reverse=True):
            print(f"wrote {path.replace(dist / path.name)}")
    print(f"Builds for {project.system.name} are {project.system.tested}.")
