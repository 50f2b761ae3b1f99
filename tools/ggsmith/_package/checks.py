"""Audits what the variants ship."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._audit import report
from .._errors import Error
from .._toolchain import extensions
from .._toolchain.building.job import Job
from .._toolchain.cpus import Feature, Variant
from .._toolchain.errors import warn

_SHOWN = 10  # faults of each variant
_REMEDY = (
    "For an instruction, look for -march=native or the like in the project's build, or list code that asks the CPU "
    "first under `allow`. For a version, build with --target."
)


def _audit(job: Job, binaries: Sequence[Path], variant: Variant, instructions: set[str]) -> dict[str, Any]:
    recipe = job.recipe
    limits = {"glibc": recipe.glibc or job.tools.system.glibc, "glibcxx": recipe.glibcxx, "cxxabi": recipe.cxxabi}
    settings: dict[str, Any] = limits | {"allow": recipe.allow}
    return report.audit(binaries, report.Rules(variant, instructions, **settings))


def _faults(job: Job, binaries: Sequence[Path], result: dict[str, Any]) -> list[str]:
    faults = [f"{binaries[0]}: {fault}" if len(binaries) == 1 else fault for fault in result["faults"]]
    return faults[:_SHOWN] + [f"{job.top}: and {len(faults) - _SHOWN} more"] * (len(faults) > _SHOWN)


def _refuse(faults: list[str]) -> None:
    if faults:
        raise Error("\n".join(["the audit failed.", *faults, _REMEDY]))


def check_variants(binaries: Mapping[Job, Sequence[Path]]) -> list[dict[str, Any]]:
    """Returns each one's report, if none has a fault."""
    results = {job: _audit(job, paths, job.variant, job.variant.instructions) for job, paths in binaries.items()}
    _refuse([fault for job, result in results.items() for fault in _faults(job, binaries[job], result)])
    for note in sorted(set.intersection(*(set(result["notes"]) for result in results.values()))):
        warn(note)
    return list(results.values())


def check_launcher(job: Job, launcher: Path) -> dict[str, Any]:
    baseline = job.variant.lineage[0]
    result = _audit(job, [launcher], baseline, baseline.checked_instructions)
    _refuse([f"the launcher {launcher.name}: {fault}" for fault in result["faults"][:_SHOWN]])
    return result


def needs(job: Job, binaries: Sequence[Path]) -> list[Feature]:
    """What the launcher must find: the features that the compiler was given, and any other that the code holds."""
    compiled = extensions.compiled_for(job.variant)
    known = job.variant.checked_instructions | {each.decoder_name for each in compiled}
    used = {row["feature"] for row in _audit(job, binaries, job.variant, known)["features"]}
    return [each for each in extensions.of(job.variant) if each in compiled or each.decoder_name in used]
