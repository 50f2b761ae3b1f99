"""Packs audited variants.

<name>/bin/<program>                a launcher
<name>/variants/<variant>/...       that build's files, as they lie in its build folder
<name>/licenses/<source>/...
<name>/manifest.json, sbom.spdx.json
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
from .._toolchain import archives, provenance, sbom
from .._toolchain.building.job import Job
from .._toolchain.cpus import Feature
from .._toolchain.errors import warn
from .._toolchain.patching.manifest import Manifest
from . import checks, launcher
from .contents import Contents

_VERSIONS = {"glibc": "glibc", "glibcxx": "GLIBCXX", "cxxabi": "CXXABI"}
_LICENCE_WORD = "(LICEN[CS]E|COPYING|COPYRIGHT|NOTICE)"
_LICENCE = re.compile(rf"{_LICENCE_WORD}([._-].*)?|(?i:{_LICENCE_WORD}(-\w+)?(\.txt|\.md|\.rst)?)")  # not license.py


def _name(lowest: Job) -> str:
    """One that some CPUs cannot run says which it needs."""
    system, recipe = lowest.tools.system, lowest.recipe
    floor = lowest.variant.name if lowest.variant.extends else ""
    return "-".join(filter(None, [recipe.name, recipe.version, system.name, floor]))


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
        "compilers": {
            name: tools.compilers[name].description for job in built for name in ["CC", *job.used_compilers()]
        },
        "flags": {name: shlex.join(flags) for name, flags in tools.flags.items()},
        "system": recipe.system,
        "options": recipe.options,
        "variants": {
            job.variant.name: {"flags": shlex.join(job.flags), "needs": [each.name for each in needs[job.variant.name]]}
            for job in built
        },
    }


def _bill_of_materials(title: str, record: dict[str, Any]) -> str:
    components = [
        *sbom.of_sources(record["sources"]),
        sbom.Component("ggsmith's launcher", licence="MIT"),
        *(sbom.Component(name, "BUILD_TOOL_OF") for name in dict.fromkeys(record["compilers"].values())),
        *(sbom.Component(name, "DYNAMIC_LINK") for name in record["libraries"]),
    ]
    return sbom.document(title, sbom.product(record["name"], record["version"], record), components)


def _check_movable(built: Mapping[Job, Contents]) -> None:
    if obstacles := [obstacle for contents in built.values() for obstacle in contents.obstacles]:
        raise Error(f"the package would not run in another folder: {obstacles[0]}")
    for path in sorted(next(iter(built.values())).fixed_run_paths):
        warn(f"the run path {path!r} does not move with the package. Its own libraries are found without it.")


def _links(files: Mapping[str, Path]) -> list[str]:
    """Those that point at a packed file beside them, as a library's shorter names do. Any other is packed as a file."""
    targets = {name: str(path.readlink()) for name, path in files.items() if path.is_symlink()}
    return [
        name
        for name, target in targets.items()
        if "/" not in target and files.get(str(Path(name).with_name(target))) == files[name].with_name(target)
    ]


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
    files["licenses/LICENSE.launcher"] = Path(__file__).with_name("LICENSE")
    for name, tree in trees.items():
        licences = (path for path in tree.rglob("*") if _LICENCE.fullmatch(path.name) and path.is_file())
        files |= {f"licenses/{name}/{path.relative_to(tree).as_posix()}": path for path in licences}

    with tempfile.TemporaryDirectory() as scratch:

        def add_text(name: str, text: str) -> None:
            files[name] = Path(scratch, name)
            files[name].write_text(text, "utf-8")

        for program in built[lowest].programs:
            name = f"bin/{Path(program).name.removesuffix(system.program_suffix)}{system.program_suffix}"
            files[name] = launcher.build(Path(scratch, name), program, needs, lowest.tools.c)
            reports = [*reports, checks.check_launcher(lowest, files[name])]
        home, outputs = manifest.path.parent, [lowest.top.parent, Path("build"), dist]
        record = _build_record(built, needs, reports) | provenance.checkout_record(home, outputs)
        record["sources"] = {
            name: provenance.source_record(each, home, outputs) for name, each in manifest.sources.items()
        }
        add_text(sbom.FILE_NAME, _bill_of_materials(_name(lowest), record))
        record["files"] = {name: archives.digest(path) for name, path in sorted(files.items())}
        add_text("manifest.json", json.dumps(record, indent=1) + "\n")
        with archives.publishing(dist, "*.tar.gz", "*.zip") as folder:
            archives.write(folder, _name(lowest), files, system, _links(files))
    versions = [f"{label} {record[rule]}" for rule, label in _VERSIONS.items() if record[rule]]
    if needed := [*versions, *record["libraries"]]:
        print(f"It needs {', '.join(needed)}.")
