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
        fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--force")
        if re.fullmatch(r"\w[\w./+-]*", rev) and self._run(*fetch, "--depth=1", "--", self._origin, rev)[0]:
            commit = self._commit("FETCH_HEAD")
        else:
            everything = ("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*", "HEAD:refs/upstream")
            self._require(*fetch, f"--depth={2**31 - 1}", "--", self._origin, *everything)
            commit = self._commit(re.sub(r"^HEAD\b", "refs/upstream", rev))
        if not commit:
            raise Error(f"{self._origin} has no commit {rev!r}. Check the id, and that it was pushed.")
        return commit

    def check_out(self, commit: str, tree: Path) -> None:
        tree.mkdir()
        places = {"GIT_WORK_TREE": tree.absolute(), "GIT_INDEX_FILE": tree.absolute().with_name(f"{tree.name}.index")}
        self._require("read-tree", "--reset", "-u", commit, **places)

    def submodules(self, commit: str) -> list[str]:
        entries = self._require("ls-tree", "-rz", commit).split("\0")
        return [entry.partition("\t")[2] for entry in entries if entry.startswith("160000 ")]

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
