"""The manylinux wheel: setuptools packs the Python package around an engine that was already built and audited."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from ...ggsmith._toolchain.archives import timestamp
from ...ggsmith._toolchain.errors import StepError
from ..project import Project


def _packaged_files() -> list[Path]:
    folders = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["package-dir"].values()
    patterns = ["pyproject.toml", "setup.py", "README.md", "LICENSE"]
    patterns += [f"{folder}/**/{name}" for folder in folders for name in ("*.py", "*.c", "*.h", "py.typed", "LICENSE")]
    return [path for pattern in patterns for path in Path().glob(pattern)]


def build(project: Project, folder: Path, version: str) -> None:
    """It works in a copy, so that nothing left in the checkout gets in, and nothing is left there."""
    # SYCL's runtime is not among the libraries that manylinux allows.
    system = "linux" if project.options.sycl else f"manylinux_{str(project.system.glibc).replace('.', '_')}"
    tag = f"{system}_{project.system.arch}"
    settings = {"GGSMITH_ENGINE": project.out.absolute(), "GGSMITH_PLATFORM": tag, "SOURCE_DATE_EPOCH": timestamp()}
    program = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    with tempfile.TemporaryDirectory() as copy:
        for path in _packaged_files():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy / path).chmod(0o644)
        metadata = Path(copy, "pyproject.toml")
        metadata.write_text(
            re.sub(r"(?m)^version = .*", f'version = "{version}"', metadata.read_text("utf-8")), "utf-8"
        )
        result = subprocess.run(
            [sys.executable, "-c", program, folder.absolute()],
            cwd=copy,
            env=os.environ | {name: str(value) for name, value in settings.items()},
            umask=0o022,
            capture_output=True,
            text=True,
        )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise StepError(f"setuptools could not make the wheel: {cause}. Run `pip install '.[release]'`.")
