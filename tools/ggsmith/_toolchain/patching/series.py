"""Applies a series of patches to a scratch tree, and says what became of each. `git apply` does the work, so a patch
may be at another line but never has fuzz."""

import codecs
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._errors import Error
from . import drift, git
from .hunks import check_hunk_counts

APPLIES, UPSTREAM, GONE, CONFLICTS = "applies", "already upstream", "target gone", "conflicts"

# A file's header, or a hunk up to whatever follows it: another hunk, another file, or a mail's signature.
_PIECE = re.compile(
    r"^--- (?P<old>.*)\n\+\+\+ (?P<new>.*)$|^@@ -(?P<line>\d+).*(?:\n(?!--- .*\n\+\+\+ |-- $)(?:[-+ \\].*|$))*", re.M
)


@dataclass(frozen=True)
class Outcome:
    patch: Path
    status: str
    gone: dict[str, str | None] = field(default_factory=dict)  # each missing file, and where it moved
    conflicts: list[str] = field(default_factory=list)  # each one's place, and then its hunk
    before: drift.Files = field(default_factory=dict, repr=False)  # the files of one that applies
    after: drift.Files = field(default_factory=dict, repr=False)
    refreshed: bytes | None = None  # one that only drifted, written anew. The tree has it in that form

    @property
    def breaks(self) -> bool:
        return self.status in (GONE, CONFLICTS)

    def __str__(self) -> str:
        gone = [f"{path} {f'moved to {to}' if to else 'does not exist'}" for path, to in self.gone.items()]
        details = (f"    {line}" for text in gone + self.conflicts for line in text.splitlines())
        return "\n".join([f"{self.patch}: {self.status}", *details])


class Patch:
    def __init__(self, path: Path, tree: Path, folder_name: str, content: bytes | None = None) -> None:
        self.path = path
        self._content = (content or path.read_bytes()).removeprefix(codecs.BOM_UTF8)
        if re.search(rb"^(\+\+\+|diff --git) .*\r$", self._content, re.M):  # the patch has CRLF, not just its target
            self._content = self._content.replace(b"\r\n", b"\n")
        if not self._content.endswith(b"\n"):
            self._content += b"\n"
        self._pieces = list(_PIECE.finditer(os.fsdecode(self._content)))

        # Paths may lack git's a/ and b/, or start with the source's own folder.
        self._strip = 1
        if headers := [(piece["old"], piece["new"]) for piece in self._pieces if not piece["line"]]:
            old, new = (re.split(r"[/\t]", name)[0] for name in headers[0])
            self._strip = 0 if old == new and old and (tree / old).exists() else 1
        self.files = self._list_files(tree)
        check_hunk_counts(path, os.fsdecode(self._content))
        if all(name.startswith(f"{folder_name}/") for name in self.files) and not (tree / folder_name).exists():
            self._strip += 1
            self.files = self._list_files(tree)

    def apply(self, tree: Path, *flags: str) -> tuple[bool, str]:
        return git.run("apply", f"-p{self._strip}", *flags, cwd=tree, stdin=self._content)

    def perform(self, tree: Path) -> Outcome:
        """Applies one that is known to fit."""
        renamed = re.findall(r"^(?:rename|copy) from (.*)\n(?:rename|copy) to ", os.fsdecode(self._content), re.M)
        names = [*self.files, *(name for name in renamed if not name.startswith("/") and ".." not in Path(name).parts)]
        before = drift.read_files(tree, names)
        succeeded, messages = self.apply(tree)
        if not succeeded:
            raise Error(f"{self.path} could not be applied in {tree}: {messages.strip()}. Check the disk.")
        return Outcome(self.path, APPLIES, before=before, after=drift.read_files(tree, names))

    def _list_files(self, tree: Path) -> list[str]:
        is_patch, text = self.apply(tree, "--numstat", "-z")
        if not is_patch:
            cause = text.strip().splitlines()[0].removeprefix("error: ").partition(" (allow")[0]
            raise Error(f"{self.path} is not a patch in UTF-8: {cause}. Write it with `git diff --output=FILE`.")
        names = [entry.split("\t", 2)[2] for entry in text.split("\0") if entry]
        if outside := [name for name in names if name.startswith("/") or ".." in Path(name).parts]:
            raise Error(f"{self.path} changes {outside[0]}, outside its source. Write its paths from the source's top.")
        return names

    def direction(self, tree: Path) -> str | None:
        """APPLIES, UPSTREAM or neither. Repeated code can fit both ways, and then the nearer place counts."""
        distances = {}
        for status, flags in ((APPLIES, ()), (UPSTREAM, ("--reverse",))):
            fits, text = self.apply(tree, "--check", "--verbose", *flags)
            if fits:
                distances[status] = sum(map(int, re.findall(r"\(offset -?(\d+) line", text)))
        return min(distances, key=distances.__getitem__, default=None)

    def take_back(self, tree: Path) -> bool:
        """Upstream may have changed the lines around it since. Less context is safe only where lines were added."""
        if direction := self.direction(tree):
            return direction == UPSTREAM and self.apply(tree, "--reverse")[0]
        always_adds = all(re.search(r"^\+.*\w", piece[0], re.M) for piece in self._pieces if piece["line"])
        return always_adds and self.apply(tree, "--reverse", "-C1")[0]

    def _hunk(self, name: str, line: str) -> str:
        header, hunks = "", []
        for piece in self._pieces:
            header = header if piece["line"] else piece[0]
            if piece["line"] == line:
                hunks.append((name not in header, piece[0].rstrip()))  # git quotes unusual names
        return min(hunks, key=lambda hunk: hunk[0], default=(True, ""))[1]

    def explain(self, tree: Path, moves: Mapping[str, str | None] | None) -> Outcome:
        gone, conflicts = {}, []
        for problem in re.findall(r"^error: (.*)", self.apply(tree, "--check", "--reject")[1], re.M):
            name = problem.removesuffix(": No such file or directory")
            if name != problem and (moves is None or name in moves):
                gone[name] = moves[name] if moves else None
            elif failed := re.fullmatch(r"patch failed: (.*):(\d+)", problem):
                conflicts.append(f"{failed[1]}:{failed[2]}\n{self._hunk(failed[1], failed[2])}")
            elif not problem.endswith(("while searching for:", "patch does not apply")):
                conflicts.append(problem)
        return Outcome(self.path, GONE if gone else CONFLICTS, gone, conflicts)


def _found_upstream(patches: list[Patch], tree: Path) -> set[Path]:
    """Takes the series back from its end, on a copy, since a later patch may have changed an earlier one's lines."""
    with tempfile.TemporaryDirectory() as folder:
        for name in {name for patch in patches for name in patch.files if (tree / name).is_file()}:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tree / name, Path(folder, name))
        return {patch.path for patch in reversed(patches) if patch.take_back(Path(folder))}


def _carry(failure: Outcome, earlier: Outcome, tree: Path, moves: Mapping[str, str | None]) -> Outcome:
    """Applies a patch that no longer fits in a refreshed form, if it only drifted."""
    diff = drift.merged_diff(earlier.before, earlier.after, tree, moves)
    if diff == b"":
        return replace(failure, conflicts=[*failure.conflicts, "Upstream has all of its changes. Remove it."])
    if diff and (content := drift.rewritten(failure.patch.read_bytes(), diff)):
        with contextlib.suppress(Error):  # text from between its diffs may now read as a stray change
            if Patch(failure.patch, tree, "/", content).apply(tree)[0]:
                return replace(failure, refreshed=content)
    return failure


def apply(
    paths: Sequence[Path],
    tree: Path,
    folder_name: str,
    moves: Mapping[str, str | None] | None = None,
    earlier: Mapping[Path, Outcome] | None = None,
) -> list[Outcome]:
    """Goes on after a patch that fails, to report them all. For a new pin, `moves` has the files that it lost, and
    `earlier` what each patch did at the old one."""
    patches = [Patch(path, tree, folder_name) for path in paths]
    upstream, outcomes = _found_upstream(patches, tree), []
    for patch in patches:
        status = patch.direction(tree) or (UPSTREAM if patch.path in upstream else None)
        if status:
            outcomes.append(patch.perform(tree) if status == APPLIES else Outcome(patch.path, status))
        elif earlier and earlier[patch.path].status == APPLIES:
            outcomes.append(_carry(patch.explain(tree, moves), earlier[patch.path], tree, moves or {}))
        else:
            outcomes.append(patch.explain(tree, moves))
    return outcomes
