"""Carries a patch to a new pin by a three-way merge, where upstream changed only nearby lines or moved a file."""

import codecs
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import git
from .hunks import split_prose

Files = dict[str, tuple[bytes, int] | None]  # each one's contents and permissions, or None where it does not exist


def read_files(tree: Path, names: list[str]) -> Files:
    paths = {name: tree / name for name in names}
    return {name: (path.read_bytes(), path.stat().st_mode) if path.is_file() else None for name, path in paths.items()}


def _write_files(tree: Path, files: Files) -> None:
    for name, file in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).unlink(missing_ok=True)
        if file:
            (tree / name).write_bytes(file[0])
            (tree / name).chmod(file[1])


def _merge(before: Files, after: Files, theirs: Files, folder: Path) -> Files | None:
    merged: Files = {}
    for name, base in before.items():
        mine, upstream = after[name], theirs[name]
        if upstream in (base, mine):
            merged[name] = mine
        elif base and mine and upstream:
            _write_files(folder, {"upstream": upstream, "base": base, "mine": mine})
            if not git.run("merge-file", "--quiet", "upstream", "base", "mine", cwd=folder)[0]:
                return None
            merged[name] = (folder / "upstream").read_bytes(), upstream[1] if mine[1] == base[1] else mine[1]
        else:
            return None
    return merged


def merged_diff(before: Files, after: Files, tree: Path, moves: Mapping[str, str | None]) -> bytes | None:
    """The change from `before` to `after` as a diff against the tree. It is empty if the tree has it all, and None if
    upstream changed the same lines, or those next to them."""
    places = {name: name if (tree / name).exists() else moves.get(name) or name for name in before}
    current = read_files(tree, list(places.values()))
    with tempfile.TemporaryDirectory() as folder:
        merged = _merge(before, after, {name: current[place] for name, place in places.items()}, Path(folder))
        if merged is None:
            return None
        files, scratch = Path(folder, "files"), git.Mirror(Path(folder), Path(folder))
        _write_files(files, current)
        start = scratch.record(files)
        _write_files(files, {places[name]: file for name, file in merged.items()})
        return scratch.diff(start, scratch.record(files))


def rewritten(patch: bytes, diff: bytes) -> bytes | None:
    """The patch with a new diff, and its description, signature, byte order mark and line ends as they were.

    None for a file of several mails, whose descriptions belong between their diffs."""
    has_crlf = re.search(rb"^(\+\+\+|diff --git) .*\r$", patch, re.M)
    text = os.fsdecode((patch.replace(b"\r\n", b"\n") if has_crlf else patch).removeprefix(codecs.BOM_UTF8))
    description, rest = split_prose(text)
    if re.search(r"^From [0-9a-f]{40} ", rest, re.M):
        return None
    content = os.fsencode(description) + diff + os.fsencode(rest)
    mark = codecs.BOM_UTF8 * patch.startswith(codecs.BOM_UTF8)
    return mark + (content.replace(b"\n", b"\r\n") if has_crlf else content)
