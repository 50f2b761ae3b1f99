"""The folder that LocalAI installs as a back end: the wheel, the packages that it needs, and `run.sh`."""

import shutil
import subprocess
import sys
from pathlib import Path

from ...ggsmith._toolchain.errors import StepError

NEWEST_GLIBC = 31  # the minor version, which is the oldest that llguidance has wheels for

_RUN = """#!/bin/sh
# LocalAI runs this with --addr. A CPython in python/ comes before the system's.
here=$(dirname "$(realpath "$0")")
export PATH="$here/python/bin:$PATH" PYTHONPATH="$here/packages" PYTHONNOUSERSITE=1
export LOCALAI_BACKEND_PARENT_WATCH="${{LOCALAI_BACKEND_PARENT_WATCH:-true}}"
exec python{version.major}.{version.minor} -P -m ggsmith backend "$@"
"""


def write(folder: Path, wheel: Path, arch: str) -> None:
    """The packages are for this Python's minor version, but do not depend on this machine's CPU or glibc."""
    systems = [*(f"manylinux_2_{minor}" for minor in range(NEWEST_GLIBC, 16, -1)), "manylinux2014"]
    own = wheel.stem.rpartition("-")[2]
    platforms = [f"--platform={name}" for name in (own, *(f"{system}_{arch}" for system in systems))]
    flags = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:", *platforms]
    command = [sys.executable, "-m", "pip", "install", *flags, f"--target={folder / 'packages'}", f"{wheel}[serve]"]
    result = subprocess.run(command, umask=0o022, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise StepError(f"pip could not install the back end's packages: {cause}. Check that it reaches its index.")
    shutil.rmtree(folder / "packages/bin")  # scripts that name this machine's Python
    (script := folder / "run.sh").write_text(_RUN.format(version=sys.version_info))
    script.chmod(0o755)
