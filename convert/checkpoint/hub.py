"""Checkpoints on the Hugging Face hub, and the choice between one of those and a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._errors import Error
from .config import Config
from .source import Folder

HUB_TIMEOUT_SECONDS = 30


@contextmanager
def _reaching_hub(repo: str, revision: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError:
        raise Error(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Error(
            f"{repo} is not a folder, and its revision {revision} could not be fetched from the hub ({cause}). "
            "Check the names and the network; for a private model, run `hf auth login`."
        ) from None


def _listing(repo: str, revision: str) -> tuple[str, list[str]]:
    """The commit and its files. When the hub cannot be reached, the cached ones serve, as in transformers."""
    from huggingface_hub import constants, model_info

    try:
        found = model_info(repo, revision=None if revision == "main" else revision, timeout=HUB_TIMEOUT_SECONDS)
        return str(found.sha), [file.rfilename for file in found.siblings or []]
    except Exception:
        cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
        reference = cache / "refs" / revision
        commit = reference.read_text("ascii").strip() if reference.is_file() else revision
        if not (re.fullmatch("[0-9a-f]{40}", commit) and (snapshot := cache / "snapshots" / commit).is_dir()):
            raise
    return commit, sorted(p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file())


class HubModel(Folder):
    """Downloads files as they are asked for, all from one commit."""

    def __init__(self, location: str, revision: str | None = None) -> None:
        super().__init__(location)
        self._revision = revision or "main"
        with _reaching_hub(location, self._revision):
            self.commit, self.file_names = _listing(location, self._revision)

    def has(self, name: str) -> bool:
        return name in self.file_names

    def names_in(self, folder: str) -> list[str]:
        return sorted(name for name in self.file_names if name.rpartition("/")[0] == folder)

    def _locate(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        if not self.has(name):
            return None
        # The cache records the branch, which finds these files offline, only for a download that asks by branch.
        revision = self.commit if self.files_used else self._revision
        with _reaching_hub(self.location, self._revision):
            path = Path(hf_hub_download(self.location, name, revision=revision))
        self.commit = path.parents[name.count("/")].name  # snapshots/<commit>/<name>
        return path


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII))


def open_source(model: str | os.PathLike[str], revision: str | None = None) -> Folder:
    location = os.fspath(model)
    if location and Path(location).is_dir():
        if revision:
            raise Error(f"{location} is a folder, which has no revision {revision}. Leave it out, or give a hub id.")
        return Folder(location)
    if Path(location).is_file():
        raise Error(f"{location} is a file. Give the checkpoint's folder, which holds config.json.")
    if isinstance(model, str) and is_hub_id(location):
        return HubModel(location, revision)
    raise Error(f"{location!r} is not a folder. Give a checkpoint's folder, or a hub id such as owner/model.")


def open_named(config: Config, field: str, beside: Folder, remedy: str, revision: str | None = None) -> Folder:
    """Another model that a config names: a folder, also from the config's own, or a hub id."""
    name = config.get(field)
    if isinstance(name, str) and name and "\0" not in name:
        for folder in (Path(name), Path(beside.location, name)):
            if os.path.isdir(folder):  # noqa: PTH112 - false for a name that is too long, where Path raises
                return Folder(str(folder))
        if is_hub_id(name):
            try:
                return open_source(name, revision)
            except Error as error:
                raise config.refusal(field, f"{error} {remedy}") from None
    raise config.refusal(field, f"That is no folder here. {remedy}")
