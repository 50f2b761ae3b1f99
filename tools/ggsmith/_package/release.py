"""Packs audited variants.

<name>/bin/<program>                a launcher
<name>/variants/<variant>/...       that build's files, as they lie in its build folder
<name>/licenses/<source>/...
<name>/manifest.json
"""

import json
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._audit import binary
from .._errors import Error
from .._toolchain import archives
from .._toolchain.building.job import Job
from .._toolchain.cpus import Feature
from .._toolchain.errors import warn
from .._toolchain.patching import staging
from .._toolchain.patching.manifest import Manifest, Source
from . import checks, launcher
from .contents import Contents

_VERSIONS = {"glibc": "glibc", "glibcxx": "GLIBCXX", "cxxabi": "CXXABI"}
_LICENCE = re.compile(r"(LICEN[CS]E|COPYING|COPYRIGHT|NOTICE)([._-].*)?", re.IGNORECASE)


def _name(lowest: Job) -> str:
    """One that some CPUs cannot run says which it needs."""
    system, recipe = lowest.tools.system, lowest.recipe
    floor = lowest.variant.name if lowest.variant.extends else ""
    return "-".join(filter(None, [recipe.name, recipe.version, system.name, floor]))


def _source_record(source: Source, home: Path, outputs: set[Path]) -> dict[str, Any]:
    if isinstance(location := source.location, Path):
        origin = str(location.relative_to(home) if location.is_relative_to(home) else location)
    else:
        origin = re.sub(r"(?<=://)[^/]*@", "", location)  # without a password or a token
    overlay = staging.overlay_files(source, outputs)
    return {
        "git" if source.rev else "path": origin,
        "rev": source.rev,
        "patches": [{"name": patch.name, "sha256": archives.digest(patch)} for patch in source.patches],
        "overlay": {place.as_posix(): archives.digest(file) for place, file in overlay.items()},
    }


def _newest(versions: Iterable[str | None]) -> str | None:
    return max(filter(None, versions), key=binary.version_number, default=None)


def _build_record(
    built: Mapping[Job, Contents], needs: Mapping[str, list[Feature]], reports: list[dict[str, Any]]
) -> dict[str, Any]:
    recipe, tools = next((job.recipe, job.tools) for job in built)
    return {
        "name": recipe.name,
        "version": recipe.version or None,
        "target": tools.system.name,
        **{rule: _newest(report[rule] for report in reports) for rule in _VERSIONS},
        "libraries": sorted({name for contents in built.values() for name in contents.outside_libraries}),
        "compilers": {variable: compiler.description for variable, compiler in tools.compilers.items()},
        "flags": {name: shlex.join(flags) for name, flags in tools.flags.items()},
        "system": recipe.system,
        "options": recipe.options,
        "variants": {
            job.variant.name: {"flags": shlex.join(job.flags), "needs": [each.name for each in needs[job.variant.name]]}
            for job in built
        },
    }


def _check_movable(built: Mapping[Job, Contents]) -> None:
    if obstacles := [obstacle for contents in built.values() for obstacle in contents.obstacles]:
        raise Error(f"the package would not run in another folder: {obstacles[0]}")
    for path in sorted(next(iter(built.values())).fixed_run_paths):
        warn(f"the run path {path!r} does not move with the package. Its own libraries are found without it.")


def release(
    manifest: Manifest,
    trees: Mapping[str, Path],
    built: Mapping[Job, Contents],
    reports: list[dict[str, Any]],
    dist: Path,
) -> None:
    """`reports` are the audit's."""
    _check_movable(built)
    lowest, system = next((job, job.tools.system) for job in built)
    needs = {job.variant.name: checks.needs(job, contents.binaries) for job, contents in built.items()}
    files = {f"variants/{job.variant.name}/{place}": path for job in built for place, path in built[job].files.items()}
    for name, tree in trees.items():
        licences = (path for path in tree.iterdir() if _LICENCE.fullmatch(path.name) and path.is_file())
        files |= {f"licenses/{name}/{path.name}": path for path in licences}

    with tempfile.TemporaryDirectory() as scratch:
        for program in built[lowest].programs:
            name = f"bin/{Path(program).name.removesuffix(system.program_suffix)}{system.program_suffix}"
            files[name] = launcher.build(Path(scratch, name), program, needs, lowest.tools.c)
            reports = [*reports, checks.check_launcher(lowest, files[name])]
        outputs = {lowest.top.parent.resolve(), dist.resolve()}
        record: dict[str, Any] = _build_record(built, needs, reports) | {
            "sources": {
                name: _source_record(each, manifest.path.parent, outputs) for name, each in manifest.sources.items()
            },
            "files": {name: archives.digest(path) for name, path in sorted(files.items())},
        }
        files["manifest.json"] = Path(scratch, "manifest.json")
        files["manifest.json"].write_text(json.dumps(record, indent=1) + "\n")
        with archives.publishing(dist, "*.tar.gz", "*.zip") as folder:
            archives.write(folder, _name(lowest), files, system)
    versions = [f"{label} {record[rule]}" for rule, label in _VERSIONS.items() if record[rule]]
    if needed := [*versions, *record["libraries"]]:
        print(f"It needs {', '.join(needed)}.")
