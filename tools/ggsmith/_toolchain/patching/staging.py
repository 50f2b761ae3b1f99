"""Copies each source and patches the copy. Either every source is staged, or nothing changes."""

import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._errors import Error
from . import series
from .git import Mirror
from .manifest import Source
from .series import Outcome


@dataclass(frozen=True)
class Staged:
    tree: Path
    outcomes: list[Outcome]
    warnings: list[str]


def folder_name(source: Source) -> str:
    """What a patch's paths may start with, if it was made one folder further up."""
    return Path(source.location).resolve().name if not source.rev else "/"


def _copy_folder(folder: Path, tree: Path, output: Path) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if name == ".git" or Path(parent, name).resolve() == output.resolve()]

    shutil.copytree(folder, tree, symlinks=True, ignore=left_out, copy_function=shutil.copy)
    for path in [tree, *tree.rglob("*")]:  # the original may be read-only
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _prepare(source: Source, scratch: Path, output: Path) -> Staged:
    tree, warnings = scratch / "new" / source.name, []
    if source.rev:
        mirror = Mirror(source.location, scratch)
        commit = mirror.resolve(source.rev)
        mirror.check_out(commit, tree)
        warnings += [f"{source.name}: the submodule {path} is left empty." for path in mirror.submodules(commit)]
    else:
        _copy_folder(Path(source.location), tree, output)
    outcomes = series.apply(source.patches, tree, folder_name(source))
    skipped = (outcome.patch for outcome in outcomes if outcome.status == series.UPSTREAM)
    warnings += [f"{patch} is already in {source.name}. Remove it from the manifest." for patch in skipped]
    return Staged(output / source.name, outcomes, warnings)


def _marker(tree: Path) -> Path:
    return tree.with_name(f".{tree.name}.staged")


def _check_replaceable(tree: Path, sources: Sequence[Source]) -> None:
    if os.path.lexists(tree) and not _marker(tree).exists():
        raise Error(f"{tree} exists, and is not a staged tree. Move it, or stage into another folder.")
    inputs = (path for source in sources for path in (source.location, *source.patches) if isinstance(path, Path))
    for path in inputs:
        if path.resolve().is_relative_to(tree.resolve()):
            raise Error(f"{path} lies in {tree}, which staging replaces. Stage into another folder.")


def _keep_times(old: Path, new: Path) -> None:
    """Builds that go by time then see only the files that changed."""
    for path in new.rglob("*"):
        earlier = old / path.relative_to(new)
        if not path.is_symlink() and path.is_file() and earlier.is_file() and filecmp.cmp(earlier, path, False):
            os.utime(path, ns=(earlier.stat().st_atime_ns, earlier.stat().st_mtime_ns))


def stage(sources: Sequence[Source], output: Path) -> list[Staged]:
    for source in sources:
        _check_replaceable(output / source.name, sources)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output, prefix=".partial-") as folder:
        scratch = Path(folder)
        for side in ("new", "old"):
            (scratch / side).mkdir()
        results = [_prepare(source, scratch, output) for source in sources]
        if broken := [str(outcome) for result in results for outcome in result.outcomes if outcome.breaks]:
            heading = "nothing was staged, because not every patch applies. Refresh or remove these:"
            raise Error("\n".join([heading, *broken]))
        for result in results:
            _keep_times(result.tree, scratch / "new" / result.tree.name)
        for result in results:
            _marker(result.tree).touch()
            if result.tree.exists():
                result.tree.rename(scratch / "old" / result.tree.name)
            (scratch / "new" / result.tree.name).rename(result.tree)
    return results
