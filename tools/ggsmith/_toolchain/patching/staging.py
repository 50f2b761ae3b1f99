"""Copies each source, then overlays and patches the copy. Either every source is staged, or nothing changes."""

import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator, Sequence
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


def _is_left_out(path: Path, outputs: Collection[Path]) -> bool:
    return path.name == ".git" or (path.is_dir() and path.resolve() in outputs)


def _copy_folder(folder: Path, tree: Path, outputs: Collection[Path]) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if _is_left_out(Path(parent, name), outputs)]

    shutil.copytree(folder, tree, symlinks=True, ignore=left_out, copy_function=shutil.copy)
    for path in [tree, *tree.rglob("*")]:  # the original may be read-only
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _files_in(own: Path, place: Path, outputs: Collection[Path]) -> Iterator[tuple[Path, Path]]:
    if not own.is_dir():
        if not own.is_file():
            raise Error(f"{own} is in an overlay, and is not a file or a link to one. Remove it.")
        yield own, place
        return
    if own.is_symlink() and own.parent.resolve().is_relative_to(own.resolve()):
        raise Error(f"{own} is in an overlay, and links to a folder that holds it. Remove it.")
    for path in sorted(own.iterdir()):
        if not _is_left_out(path, outputs):
            yield from _files_in(path, place / path.name, outputs)


def overlay_files(source: Source, outputs: Collection[Path] = ()) -> dict[Path, Path]:
    """Each place in the source that the overlay fills, and the user's file for it. Links are followed, since they
    would lead nowhere from there. `outputs` are resolved folders to leave out."""
    return {place: file for own, top in source.overlay for file, place in _files_in(own, Path(top), outputs)}


def lay_over(source: Source, tree: Path, outputs: Collection[Path] = ()) -> None:
    """A folder's files join those that the source has there, and replace any of the same name."""
    for place, file in overlay_files(source, outputs).items():
        copy, problem = tree / place, None
        if copy.is_dir():
            problem = "is a folder"
        elif not copy.parent.resolve().is_relative_to(tree.resolve()):
            problem = "is behind a link that leaves it"
        elif any((tree / folder).is_file() for folder in place.parents):
            problem = "is below a file"
        if problem:
            raise Error(f"{file} cannot go to {place} in {source.name}, which {problem}. Give the file's own place.")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)  # which may be a link
        shutil.copyfile(file, copy).chmod(file.stat().st_mode | stat.S_IWUSR)


def _prepare(source: Source, scratch: Path, output: Path, outputs: Collection[Path]) -> Staged:
    tree, warnings = scratch / "new" / source.name, []
    if source.rev:
        mirror = Mirror(source.location, scratch)
        commit = mirror.resolve(source.rev)
        mirror.check_out(commit, tree)
        warnings += [f"{source.name}: the submodule {path} is left empty." for path in mirror.submodules(commit)]
    else:
        _copy_folder(Path(source.location), tree, outputs)
    lay_over(source, tree, outputs)
    outcomes = series.apply(source.patches, tree, folder_name(source))
    skipped = (outcome.patch for outcome in outcomes if outcome.status == series.UPSTREAM)
    warnings += [f"{patch} is already in {source.name}. Remove it from the manifest." for patch in skipped]
    return Staged(output / source.name, outcomes, warnings)


def _marker(tree: Path) -> Path:
    return tree.with_name(f".{tree.name}.staged")


def _check_replaceable(tree: Path, sources: Sequence[Source]) -> None:
    if os.path.lexists(tree) and not _marker(tree).exists():
        raise Error(f"{tree} exists, and is not a staged tree. Move it, or stage into another folder.")
    for path in (path for source in sources for path in (source.location, *source.patches, *dict(source.overlay))):
        if isinstance(path, Path) and path.resolve().is_relative_to(tree.resolve()):
            raise Error(f"{path} lies in {tree}, which staging replaces. Stage into another folder.")


def _keep_times(old: Path, new: Path) -> None:
    """Builds that go by time then see only the files that changed."""
    for path in new.rglob("*"):
        earlier = old / path.relative_to(new)
        if not path.is_symlink() and path.is_file() and earlier.is_file() and filecmp.cmp(earlier, path, False):
            os.utime(path, ns=(earlier.stat().st_atime_ns, earlier.stat().st_mtime_ns))


def stage(sources: Sequence[Source], output: Path, other_outputs: Sequence[Path] = ()) -> list[Staged]:
    """A source or an overlay may hold the outputs, which are then left out of its copy."""
    outputs = {folder.resolve() for folder in (output, *other_outputs)}
    for source in sources:
        _check_replaceable(output / source.name, sources)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output, prefix=".partial-") as folder:
        scratch = Path(folder)
        for side in ("new", "old"):
            (scratch / side).mkdir()
        results = [_prepare(source, scratch, output, outputs) for source in sources]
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
