"""Where a package's code came from, as its manifest records it."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .archives import digest
from .patching import staging
from .patching.manifest import Source


def _git(folder: Path, *words: str) -> str:
    """Empty if git fails, as it does outside a repository."""
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    result = subprocess.run(["git", "--no-optional-locks", *words], cwd=folder, env=env, capture_output=True)
    return "" if result.returncode else os.fsdecode(result.stdout).strip()


def checkout_record(folder: Path, outputs: Collection[Path] = ()) -> dict[str, Any]:
    """`commit`, and whether the checkout is `dirty`: a file is changed, or is new and not ignored, outside `outputs`.
    Both are None if git tracks nothing in the folder, as in an unpacked copy of the sources."""
    if not (shutil.which("git") and _git(folder, "ls-files") and (commit := _git(folder, "rev-parse", "HEAD"))):
        return {"commit": None, "dirty": None}
    top = Path(_git(folder, "rev-parse", "--show-toplevel"))
    inside = [path.resolve() for path in outputs if top in path.resolve().parents]
    left_out = (f":(exclude,literal){path.relative_to(top)}" for path in inside)
    return {"commit": commit, "dirty": bool(_git(top, "status", "--porcelain", "-uall", "--", ".", *left_out))}


def source_record(source: Source, home: Path, outputs: Collection[Path] = ()) -> dict[str, Any]:
    """A repository has its pin as `rev`. A plain folder has what git knows of it. Paths start from `home`."""
    if isinstance(location := source.location, Path):
        origin = os.path.relpath(location, home) if location.is_relative_to(home) else str(location)
    else:
        origin = re.sub(r"(?<=://)[^/]*@", "", location)  # without a password or a token
    overlay = staging.overlay_files(source, {path.resolve() for path in outputs})
    return {
        "git" if source.rev else "path": origin,
        "rev": source.rev,
        **({} if source.rev else checkout_record(Path(location), outputs)),
        "patches": [{"name": patch.name, "sha256": digest(patch)} for patch in source.patches],
        "overlay": {place.as_posix(): digest(file) for place, file in overlay.items()},
    }
