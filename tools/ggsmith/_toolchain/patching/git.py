"""Runs git, and gets pinned trees from repositories, which it only reads."""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from ..._errors import Error

# Inside a git hook these point at the user's own repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")

# Files keep the bytes that were committed, whatever the user's settings or the tree's own attributes say.
_SETTINGS = ("core.autocrlf=false", "apply.whitespace=nowarn", "apply.ignoreWhitespace=no", "gc.auto=0")
_ATTRIBUTES = "* -text -ident -filter -working-tree-encoding\n"

_FETCH = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--force")
_EVERYTHING = ("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*", "HEAD:refs/upstream")


def run(*words: object, cwd: Path, stdin: bytes = b"", **variables: object) -> tuple[bool, str]:
    """Returns whether it succeeded, and then its output or else its errors. With no GIT_DIR it sees no repository."""
    if not shutil.which("git"):
        raise Error("git was not found, and it is what applies patches. Install it.")
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env = inherited | {"GIT_DIR": os.devnull, "LC_ALL": "C"} | {name: str(value) for name, value in variables.items()}
    command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *map(str, words)]
    result = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True)
    return not result.returncode, os.fsdecode(result.stdout or result.stderr)


def _cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ggsmith")
    return Path(os.environ.get("GGSMITH_CACHE") or default, "sources")


def _places(tree: Path) -> dict[str, Path]:
    return {"GIT_WORK_TREE": tree.absolute(), "GIT_INDEX_FILE": tree.absolute().with_name(f"{tree.name}.index")}


class Mirror:
    """A repository of our own with the commits that were asked for. That of a URL is kept, to fetch each pin once."""

    def __init__(self, location: Path | str, scratch: Path) -> None:
        self._origin = str(location.absolute() if isinstance(location, Path) else location)
        home = scratch if isinstance(location, Path) else _cache()
        self._folder = (home / f"{hashlib.sha256(os.fsencode(self._origin)).hexdigest()[:16]}.git").absolute()
        (self._folder / "info").mkdir(parents=True, exist_ok=True)
        (self._folder / "info/attributes").write_text(_ATTRIBUTES)
        self._require("init", "--quiet", "--bare", "--template=")

    def _run(self, *words: object, **variables: object) -> tuple[bool, str]:
        return run(*words, cwd=self._folder, stdin=b"", GIT_DIR=self._folder, **variables)

    def _require(self, *words: object, **variables: object) -> str:
        succeeded, text = self._run(*words, **variables)
        if not succeeded:
            cause = text.strip().partition("\n")[0].strip(" .")
            raise Error(f"{self._origin}: git {words[0]} failed: {cause}. Check the location, and your access.")
        return text

    def _commit(self, rev: str) -> str | None:
        found, text = self._run("rev-parse", "--verify", "--quiet", "--end-of-options", f"{rev}^{{commit}}")
        return text.strip() if found else None

    def resolve(self, rev: str) -> str:
        """The full id of a commit, a tag or a branch. Only a short id or an expression needs the whole history."""
        if re.fullmatch(r"[0-9a-f]{40}", rev) and (known := self._commit(rev)):
            return known
        if re.fullmatch(r"\w[\w./+-]*", rev) and self._run(*_FETCH, "--depth=1", "--", self._origin, rev)[0]:
            commit = self._commit("FETCH_HEAD")
        else:
            self._require(*_FETCH, f"--depth={2**31 - 1}", "--", self._origin, *_EVERYTHING)
            commit = self._commit(re.sub(r"^HEAD\b", "refs/upstream", rev))
        if not commit:
            raise Error(f"{self._origin} has no commit {rev!r}. Check the id, and that it was pushed.")
        return commit

    def check_out(self, commit: str, tree: Path) -> None:
        tree.mkdir()
        self._require("read-tree", "--reset", "-u", commit, **_places(tree))

    def switch(self, commit: str, tree: Path) -> None:
        """Makes a tree that `check_out` wrote hold exactly this commit. Only the files that differ are written."""
        self._require("clean", "-ffdxq", **_places(tree))
        self._require("read-tree", "--reset", "-u", commit, **_places(tree))

    def record(self, tree: Path) -> str:
        """Stores a folder's files, and returns the id of their tree."""
        self._require("add", "--all", "--force", **_places(tree))
        return self._require("write-tree", **_places(tree)).strip()

    def diff(self, old: str, new: str) -> bytes:
        return os.fsencode(self._require("diff-tree", "-p", "-M", "--binary", old, new)) if old != new else b""

    def common_ancestor(self, old: str, new: str) -> str:
        """Pins are fetched without their history, so this fetches more of it until the two meet."""
        for depth in (0, 2**6, 2**9, 2**12, 2**31 - 1):
            if depth and not self._run(*_FETCH, f"--depth={depth}", "--", self._origin, old, new)[0]:
                self._require(*_FETCH, f"--depth={depth}", "--", self._origin, *_EVERYTHING)
            found, text = self._run("merge-base", old, new)
            if found and all(self._reaches(text.strip(), pin) for pin in (old, new)):
                return text.strip()
        if not found:
            raise Error(f"{self._origin}: the two pins have no history in common.")
        return text.strip()

    def _reaches(self, base: str, commit: str) -> bool:
        """Whether the line of first parents is whole. A merged branch may lead to the base by a shorter way."""
        return all(self.parents(first) for first in self.first_parents(base, commit)[:1])

    def first_parents(self, base: str, commit: str) -> list[str]:
        """The commits after the base, oldest first."""
        return self._require("rev-list", "--first-parent", "--reverse", f"{base}..{commit}").split()

    def parents(self, commit: str) -> list[str]:
        return self._require("rev-list", "--parents", "-n1", commit).split()[1:]

    def subject(self, commit: str) -> str:
        return self._require("rev-list", "--format=%s", "-n1", commit).partition("\n")[2].strip()

    def submodules(self, commit: str) -> list[str]:
        entries = self._require("ls-tree", "-rz", commit).split("\0")
        return [entry.partition("\t")[2] for entry in entries if entry.startswith("160000 ")]

    def changed(self, old: str, new: str) -> set[str]:
        return set(self._require("diff-tree", "-r", "-z", "--name-only", old, new).split("\0")[:-1])

    def moves(self, old: str, new: str) -> dict[str, str | None]:
        """Each file that is gone, and where it went: by its contents, or else by a name that only one new file has."""
        words = iter(self._require("diff-tree", "-r", "-z", "-M", "-l0", "--name-status", old, new).split("\0")[:-1])
        changes = [(status[0], next(words), next(words) if status[0] == "R" else None) for status in words]
        added: dict[str, list[str]] = {}
        for status, path, _ in changes:
            if status == "A":
                added.setdefault(Path(path).name, []).append(path)
        by_name = {name: paths[0] for name, paths in added.items() if len(paths) == 1}
        return {path: to or by_name.get(Path(path).name) for status, path, to in changes if status in "DR"}
