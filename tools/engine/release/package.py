"""`scons release`: audits the engine, and then writes its archives, its wheel and their checksums, or none of them."""

import json
import tempfile
from pathlib import Path

from ...ggsmith._toolchain import archives
from ...ggsmith._toolchain.errors import warn
from .. import debug_files
from ..engine import Engine
from ..project import Project
from . import localai, records, rules, wheel


def _floor(project: Project) -> list[str]:
    """Without the baseline: the variants of which a CPU must run one."""
    lowest = [each for each in project.variants if not any(below in project.variants for below in each.lineage[:-1])]
    return [each.name for each in lowest if each is not project.baseline]


def _write_archive(project: Project, built: Engine, folder: Path, top: str) -> None:
    places = {path: path.relative_to(project.out).as_posix() for path in built.files}
    files = {place: path for path, place in places.items()}
    files |= {path.name: path for path in (Path("LICENSE"), records.write_sbom(project, built))}
    record = records.manifest(project, built, files)
    if record["dirty"]:
        warn("the checkout has changes that are not committed. The manifest records it as dirty.")
    (manifest := project.out / "generated/manifest.json").write_text(json.dumps(record, indent=1) + "\n")
    archives.write(
        folder, top, files | {manifest.name: manifest}, project.system, [places[link] for link in built.links]
    )


def _write_debug_files(built: Engine, folder: Path, top: str) -> None:
    """In the layout in which debuggers look for them."""
    files = {f"{top}/LICENSE": Path("LICENSE")}
    for path in built.debug_files:
        number = debug_files.build_id(path)
        files[f"{top}/.build-id/{number[:2]}/{number[2:]}.debug"] = path
    archives.write_tar(folder / f"{top}.tar.xz", files)


def _name(project: Project) -> str:
    return "-".join(["ggsmith", project.version, project.system.name, *_floor(project)])


def _write_wheel(project: Project, folder: Path) -> None:
    """A wheel's tags know no CPU, so its version has the floor, as a label."""
    floor = ".".join(_floor(project))
    label = floor and ("." if "+" in project.version else "+") + floor
    wheel.build(project, folder, project.version + label)


def release(project: Project, built: Engine) -> None:
    rules.audit(project, built)
    top = _name(project)
    with archives.publishing(Path(project.options.dist_dir), "ggsmith-*") as folder:
        _write_archive(project, built, folder, top)
        if built.debug_files:
            _write_debug_files(built, folder, f"{top}-debug")
        if project.system.os == "linux":
            _write_wheel(project, folder)
    print(f"Builds for {project.system.name} are {project.system.tested}.")


def localai_backend(project: Project, built: Engine) -> None:
    """It replaces an earlier folder of its name."""
    rules.audit(project, built)
    records.write_sbom(project, built)  # for the wheel
    target = Path(project.options.dist_dir, f"{_name(project)}-localai")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as name:
        _write_wheel(project, work := Path(name).absolute())
        localai.write(work / "new", next(work.glob("*.whl")), project.system.arch)
        if target.exists():
            target.rename(work / "old")
        print(f"wrote {(work / 'new').rename(target)}")
