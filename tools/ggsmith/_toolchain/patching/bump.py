"""Reviews a new pin for a source. It compiles nothing, and stages nothing."""

import glob
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..._errors import Error
from . import series, usage
from .git import Mirror
from .manifest import Manifest, Source
from .staging import folder_name


@dataclass(frozen=True)
class Review:
    source: str
    old_rev: str
    new_rev: str
    patches: list[series.Outcome]
    headers: list[usage.LostHeader]
    functions: list[usage.LostFunction]

    @property
    def breaks(self) -> bool:
        return bool(self.headers or self.functions or any(outcome.breaks for outcome in self.patches))

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"breaks": self.breaks}

    def __str__(self) -> str:
        findings = map(str, [*self.patches, *self.headers, *self.functions])
        return "\n".join([f"{self.source}: {self.old_rev[:12]} to {self.new_rev[:12]}", *findings])


def _user_files(manifest: Manifest, source: Source) -> list[Path]:
    files = set()
    for pattern in source.used_by:
        names = glob.glob(pattern, root_dir=manifest.path.parent, recursive=True)  # noqa: PTH207 (it may be absolute)
        if not (found := {path for name in names if (path := manifest.path.parent / name).is_file()}):
            raise Error(f"{manifest.path}: used_by's {pattern!r} matches no file. Paths start from that folder.")
        files |= found
    return sorted(files)


def review(manifest: Manifest, source: Source, rev: str) -> Review:
    if not source.rev:
        raise Error(f"{manifest.path}: {source.name} is a `path`, which has no pin. Give it `git` and `rev` instead.")
    user_files = _user_files(manifest, source)
    with tempfile.TemporaryDirectory() as folder:
        mirror, old, new = Mirror(source.location, Path(folder)), Path(folder, "old"), Path(folder, "new")
        old_rev, new_rev = mirror.resolve(source.rev), mirror.resolve(rev)
        mirror.check_out(old_rev, old)
        mirror.check_out(new_rev, new)
        moves = mirror.moves(old_rev, new_rev)
        outcomes = series.apply(source.patches, new, folder_name(source), moves)
        # Both sides get the same patches, so what a broken one adds is not reported again as lost.
        series.apply([outcome.patch for outcome in outcomes if not outcome.breaks], old, folder_name(source))
        losses = usage.losses(user_files, usage.Tree(old), usage.Tree(new), moves)
    return Review(source.name, old_rev, new_rev, outcomes, *losses)
