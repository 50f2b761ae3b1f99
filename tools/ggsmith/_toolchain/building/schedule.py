"""The SConstruct that runs the variants' builds side by side. runner.py writes their commands to plan.json."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any


def _run(target: list[Any], source: list[Any], env: Any) -> int:
    """Leaves a file at the target's path if the command succeeds, and one named `failed` if it does not."""
    job, words = env["JOB"], env["JOB"][target[0].name]
    folder, label = Path(job["variant"]), f"[{job['variant']}] ".encode()
    with (folder / "log").open("ab") as log:
        log.write(os.fsencode(shlex.join(words) + "\n"))
        settings = {"cwd": job["folder"], "env": os.environ | job["variables"]}
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **settings) as process:
            for line in process.stdout or ():
                log.write(line)
                log.flush()
                if job["verbose"]:
                    os.write(sys.stderr.fileno(), label + line)
    (folder / ("failed" if process.returncode else target[0].name)).touch()
    return process.returncode


def _announce(target: list[Any], source: list[Any], env: Any) -> str:
    return f"{target[0].name} {env['JOB']['variant']}"


def _declare(jobs: list[dict[str, Any]]) -> None:
    """Only the project's own build knows what is out of date, so that always runs."""
    from SCons.Script import Action, DefaultEnvironment

    env, action = DefaultEnvironment(tools=[]), Action(_run, strfunction=_announce)
    for job in jobs:
        before = []
        if job["configure"]:  # again when files come or go, since a project may glob them
            before = env.Command(f"{job['variant']}/configure", env.Value(job["listing"]), action, JOB=job)
        env.Default(env.AlwaysBuild(env.Command(f"{job['variant']}/build", before, action, JOB=job)))


if __name__ == "SCons.Script":
    _declare(json.loads(Path("plan.json").read_text()))
