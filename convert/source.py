"""Where a checkpoint's files come from: a folder, or a model on the hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._errors import Error

LARGEST_TEXT_FILE = 256 << 20
HUB_TIMEOUT_SECONDS = 30
REMEDY_DAMAGED = "Download or save the checkpoint again."


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_text(path: Path) -> str:
    try:
        return _checked(path).read_text("utf-8-sig")
    except UnicodeError as error:
        raise Error(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_checked(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object. {REMEDY_DAMAGED}")
    return content


def _checked(path: Path) -> Path:
    if (size := path.stat().st_size) > LARGEST_TEXT_FILE:
        raise Error(f"{path} has {size} bytes; the limit is {LARGEST_TEXT_FILE}. {REMEDY_DAMAGED}")
    refuse_lfs_pointer(path)
    return path


@contextmanager
def expecting_layout(path: Path | str) -> Iterator[None]:
    """Blames the file when code that walks its JSON meets a missing field or one of the wrong type."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise Error(f"{path} is not laid out as transformers saves it: {cause}. {REMEDY_DAMAGED}") from None


class Folder:
    def __init__(self, location: str) -> None:
        self.location = location
        self.name = Path(os.path.abspath(location)).name  # noqa: PTH100 - a link keeps the name that it was given by
        self.files_used: set[Path] = set()

    def _locate(self, name: str) -> Path | None:
        path = Path(self.location, name)
        return path if path.is_file() else None

    def find(self, name: str) -> Path | None:
        if path := self._locate(name):
            self.files_used.add(path)
        return path

    def require(self, name: str, remedy: str = REMEDY_DAMAGED) -> Path:
        if path := self.find(name):
            return path
        raise Error(f"{self.location} has no {name}. {remedy}")

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self.find(name)) else {}


@contextmanager
def _reaching_hub(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError:
        raise Error(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Error(
            f"{repo} is not a folder, and could not be fetched from the hub ({cause}). "
            "Check the name and the network; for a private model, run `hf auth login`."
        ) from None


def _hub_listing(repo: str) -> tuple[str, list[str]]:
    """The newest commit and its files. When the hub cannot be reached, the cached ones serve, as in transformers."""
    from huggingface_hub import constants, model_info

    try:
        found = model_info(repo, timeout=HUB_TIMEOUT_SECONDS)
        return str(found.sha), [file.rfilename for file in found.siblings or []]
    except Exception:
        cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
        if not (cache / "refs/main").is_file():
            raise
    snapshot = cache / "snapshots" / (cache / "refs/main").read_text("ascii").strip()
    return snapshot.name, sorted(p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file())


class HubModel(Folder):
    """Downloads files as they are asked for, all from one commit."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        with _reaching_hub(location):
            self.commit, self.file_names = _hub_listing(location)

    def _locate(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        if name not in self.file_names:
            return None
        # The cache records the branch, which finds these files offline, only for a download that asks by branch.
        revision = self.commit if self.files_used else None
        with _reaching_hub(self.location):
            path = Path(hf_hub_download(self.location, name, revision=revision))
        self.commit = path.parents[name.count("/")].name  # snapshots/<commit>/<name>
        return path


def open_source(model: str | os.PathLike[str]) -> Folder:
    location = os.fspath(model)
    if location and Path(location).is_dir():
        return Folder(location)
    if Path(location).is_file():
        raise Error(f"{location} is a file. Give the checkpoint's folder, which holds config.json.")
    if isinstance(model, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", location, re.ASCII):
        return HubModel(location)
    raise Error(f"{location!r} is not a folder. Give a checkpoint's folder, or a hub id such as owner/model.")
