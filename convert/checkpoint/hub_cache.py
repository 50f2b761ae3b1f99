"""What huggingface_hub's cache knows of a repository. A file that it lacks may well exist on the hub.

refs/<branch>               its commit
snapshots/<commit>/<name>   the files that were downloaded
.no_exist/<commit>/<name>   those that were asked for in vain
trees/<commit>.json         the names of all files, from snapshot_download
.ggsmith/<commit>.json      the same, from us
"""

import json
import re
import uuid
from contextlib import suppress
from pathlib import Path


def _store(path: Path, text: str) -> None:
    """Another process sees the old text or the new one."""
    if path.is_file() and path.read_bytes() == text.encode():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.write_text(text, "ascii")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class CachedRepository:
    def __init__(self, repo: str) -> None:
        from huggingface_hub import constants

        self._folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        """None unless some of its files are cached."""
        reference = self._folder / "refs" / revision
        commit = reference.read_text("ascii").strip() if reference.is_file() else revision
        return commit if re.fullmatch("[0-9a-f]{40}", commit) and self.snapshot(commit).is_dir() else None

    def file_names(self, commit: str) -> list[str]:
        snapshot = self.snapshot(commit)
        return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())

    def is_marked_absent(self, commit: str, name: str) -> bool:
        return (self._folder / ".no_exist" / commit / name).is_file()

    def listing(self, commit: str) -> list[str] | None:
        """The names of all the commit's files on the hub, if they were noted."""
        for folder in (".ggsmith", "trees"):
            with suppress(OSError, ValueError, LookupError, TypeError):
                return list(json.loads((self._folder / folder / f"{commit}.json").read_bytes())["files"])
        return None

    def record(self, revision: str, commit: str, names: list[str]) -> None:
        with suppress(OSError):  # a cache that is read-only still serves its files
            _store(self._folder / ".ggsmith" / f"{commit}.json", json.dumps({"files": names}))
            if revision != commit:
                _store(self._folder / "refs" / revision, commit)
