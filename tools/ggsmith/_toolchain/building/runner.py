"""Builds variants of a staged project through SCons, and says why one failed."""

import contextlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..._errors import Error
from .. import cpus
from ..cpus import Variant
from .job import WORK, Job
from .recipe import Recipe
from .toolchain import FLAG_VARIABLES, Toolchain

# The scripts hold the flags, and an outer make or SCons must not steer these builds.
_UNSET = (*FLAG_VARIABLES, "AR", "MAKEFLAGS", "MFLAGS", "MAKELEVEL", "SCONSFLAGS")

_FIRST_ERROR = re.compile(r"(?<![\w=/-])error( \w+)?:|CMake Error|undefined (reference|symbol)|multiple def|\*\*\* ")
_LINES_BEFORE, _LINES_AFTER = 4, 30


class BuildError(Error):
    """The project's own build failed."""


def _rank(variant: Variant) -> float:
    """The table's order, with each level of x86-64 just below the CPU that it is cut from."""
    return _rank(variant.lineage[-2]) - 0.5 if variant in cpus.LEVELS.values() else cpus.VARIANTS.index(variant)


def choose_variants(names: Sequence[str], arch: str, where: str) -> list[Variant]:
    """From the lowest up. Names of another architecture are passed over, so that one list serves every target."""
    chosen, foreign = set(), {variant.name for variant in cpus.VARIANTS if variant.arch != arch}
    for name in (name for name in names if name not in foreign):
        try:
            chosen.update(cpus.libraries(arch) if name == "all" else [cpus.find(name, arch)])
        except ValueError as error:
            raise Error(f"{where}: {error}") from None
    if not chosen:
        raise Error(f"{where} names no variant for {arch}. Add some of: {', '.join(cpus.named(arch))}.")
    return sorted(chosen, key=_rank)


def _first_error(log: Path) -> str:
    lines = log.read_text("utf-8", "replace").splitlines()
    first = next((number for number, line in enumerate(lines) if _FIRST_ERROR.search(line)), None)
    shown = lines[-_LINES_AFTER:] if first is None else lines[max(first - _LINES_BEFORE, 0) : first + _LINES_AFTER]
    return "\n".join(shown)


def _run_scons(folder: Path, side_by_side: int) -> int:
    """In a process group of its own, so that every compiler ends when we are told to."""
    schedule = Path(__file__).with_name("schedule.py")
    words = [sys.executable, "-P", "-m", "SCons", "-Q", "--no-site-dir", f"--jobs={side_by_side}", f"--file={schedule}"]
    env = {name: value for name, value in os.environ.items() if name not in _UNSET}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, cwd=folder, env=env | {"PYTHONUNBUFFERED": "1"}, process_group=0, **pipes) as scons:  # type: ignore[call-overload]
        try:
            for line in scons.stdout:
                if not re.match(rb"scons: \*\*\* \[.*\] Error -?\d+$", line):  # the log says more
                    print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(scons.pid, signal.SIGTERM)
            raise
    return int(scons.returncode)


def run(jobs: Sequence[Job], out: Path, processes: int | None = None, verbose: bool = False) -> None:
    if not importlib.util.find_spec("SCons"):
        raise Error("building needs SCons, which is not installed. Run `pip install scons`.")
    processes = processes or len(os.sched_getaffinity(0))
    side_by_side = min(processes, len(jobs))
    plan = [job.prepare(math.ceil(processes / side_by_side), verbose) for job in jobs]
    (out / WORK / "plan.json").write_text(json.dumps(plan))
    status = _run_scons(out / WORK, side_by_side)
    if failed := [job for job in jobs if (job.work / "failed").exists()]:
        log, names = failed[0].work / "log", " and ".join(job.variant.name for job in failed)
        raise BuildError(f"{jobs[0].recipe.source} does not build for {names}. From {log}:\n{_first_error(log)}")
    if status:
        raise Error(f"SCons ended with status {status} in {out / WORK}. Remove that folder, and build again.")


def try_build(recipe: Recipe, trees: Mapping[str, Path], out: Path) -> str | None:
    """Builds the lowest variant from these staged trees, and returns what went wrong, if anything did."""
    tools = Toolchain()
    job = Job(recipe, choose_variants(recipe.variants, tools.system.arch, recipe.where)[0], tools, trees, out)
    try:
        run([job], out)
    except BuildError as error:
        return str(error)
    try:
        job.programs()
    except Error as error:
        return str(error)
    return None
