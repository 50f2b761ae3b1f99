"""Audits what a variant ships."""

from collections.abc import Iterable
from pathlib import Path

from .._audit import report
from .._errors import Error
from .._toolchain import extensions
from .._toolchain.building.job import Job
from .._toolchain.cpus import Feature, Variant
from .contents import Contents

_SHOWN = 10  # faults of each variant


def _rules(job: Job, variant: Variant, instructions: set[str]) -> report.Rules:
    return report.Rules(variant, instructions, job.recipe.glibc or job.tools.system.glibc)


def faults(job: Job, binaries: Iterable[Path], variant: Variant) -> list[str]:
    rules = _rules(job, variant, variant.instructions)
    found = [f"{path}: {fault}" for path in binaries for fault in report.audit(path, rules)["faults"]]
    return found[:_SHOWN] + [f"{job.top}: and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)


def refuse(found: list[str]) -> None:
    if found:
        remedy = (
            "Look for -march=native or the like in the project's build. List code that asks the CPU first under "
            "`allow`. For an older glibc or C++ library, build with --target."
        )
        raise Error("\n".join([f"the audit failed. {remedy}", *found]))


def needs(job: Job, contents: Contents) -> list[Feature]:
    """What the launcher must find: the features that the compiler was given, and any other that the code holds."""
    compiled = extensions.compiled_for(job.variant)
    rules = _rules(job, job.variant, job.variant.checked_instructions | {each.decoder_name for each in compiled})
    functions = (function for path in contents.binaries for function in report.audit(path, rules)["functions"])
    used = {name for function in functions for name in function["features"]}
    return [each for each in extensions.of(job.variant) if each in compiled or each.decoder_name in used]
