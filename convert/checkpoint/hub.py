"""Checkpoints on the Hugging Face hub, and the choice between one of those and a folder."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..._errors import Error
from .config import Config
from .hub_cache import CachedRepository
from .safetensors import read_safetensors, tensors_of_header
from .source import Folder
from .tensor import Array, Stored, Tensor

HUB_TIMEOUT_SECONDS = 30
RETRY_DELAYS_SECONDS = (1, 2, 4)
LONGEST_RETRY_AFTER_SECONDS = 60
# Nearly every repository that could have one of these does, and the converted file would be wrong without it.
_USUAL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json"),
)

Answer = TypeVar("Answer")


def _status_of(error: Exception) -> int | None:
    """None if no answer came."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_busy(error: Exception) -> bool:
    status = _status_of(error) or 0
    return status in (408, 429) or status >= 500


def _cause_and_remedy(error: Exception) -> tuple[str, str]:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set", "Run this once with the network, and without HF_HUB_OFFLINE."
    if not _status_of(error) and isinstance(error.__cause__, Exception):  # a download wraps the hub's answer
        error = error.__cause__
    if _is_busy(error):
        return f"the hub answers {_status_of(error)}", "Try again later."
    if status := _status_of(error):
        return f"the hub answers {status}", "Check the names; for a private model, run `hf auth login`."
    return str(error).strip().partition("\n")[0].rstrip("."), "Check the names and the network."


@contextmanager
def _reaching_hub(repo: str, failure: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError:
        raise Error(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        if isinstance(error, OSError) and error.errno:  # of the cache's disk
            raise
        cause, remedy = _cause_and_remedy(error)
        raise Error(f"{failure} ({cause}). {remedy}") from None


def _pause_before_retry(error: Exception, attempt: int) -> float | None:
    """None if another try is of no use. A connection that fails gets one more at once, so the cache soon serves."""
    if _status_of(error) is None:
        return 0 if attempt == 0 else None
    if not _is_busy(error) or attempt == len(RETRY_DELAYS_SECONDS):
        return None
    asked = error.response.headers.get("Retry-After", "")  # type: ignore[attr-defined]
    return min(int(asked), LONGEST_RETRY_AFTER_SECONDS) if asked.isdecimal() else RETRY_DELAYS_SECONDS[attempt]


def _with_retries(repo: str, request: Callable[[], Answer]) -> Answer:
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:
            if (seconds := _pause_before_retry(error, attempt)) is None:
                raise
            if seconds:
                logging.getLogger("ggsmith").warning(
                    f"{repo}: the hub answers {_status_of(error)}. Trying again in {seconds:g} s."
                )
        time.sleep(seconds)
        attempt += 1


def _listing(repo: str, revision: str) -> tuple[str, list[str]]:
    """The commit and its files."""
    from huggingface_hub import model_info

    asked = None if revision == "main" else revision
    found = _with_retries(repo, lambda: model_info(repo, revision=asked, timeout=HUB_TIMEOUT_SECONDS))
    return str(found.sha), [file.rfilename for file in found.siblings or []]


@dataclass(frozen=True, kw_only=True)
class _Remote(Stored):
    """A tensor whose file is not downloaded. Planning reads a few small ones, such as a quantizer's settings."""

    fetch: Callable[[int, int], bytes]  # so many bytes, from this place in the file's data

    def read(self, first: int, count: int) -> Array:
        width, (down, across) = self.dtype.itemsize, self.strides or (self.row_size, 1)
        span = (count - 1) * down + (self.row_size - 1) * across + 1
        content = self.fetch(span * width, self.start + first * down * width)
        return np.ndarray((count, self.row_size), self.dtype, content, strides=(down * width, across * width)).copy()

    def equals(self, other: Tensor) -> bool:
        """By the first row, since an output matrix and an embedding may have gigabytes."""
        return self.shape == other.shape and np.array_equal(self.floats(0, 1), other.floats(0, 1))


class HubModel(Folder):
    """Downloads files as they are asked for, all from one commit. When the hub fails, the cached commit serves."""

    def __init__(self, location: str, revision: str | None = None) -> None:
        super().__init__(location)
        self._revision, self._cache = revision or "main", CachedRepository(location)
        self.is_listed = True  # else `file_names` are only the cached ones
        failure = f"{location} is not a folder, and its revision {self._revision} could not be fetched from the hub"
        with _reaching_hub(location, failure):
            try:
                self.commit, self.file_names = _listing(location, self._revision)
            except Exception as error:
                if not (commit := self._cache.commit_of(self._revision)):
                    raise
                self._use_cached(commit, error)

    def _use_cached(self, commit: str, error: Exception) -> None:
        from huggingface_hub import constants

        listed = self._cache.listing(commit)
        self.commit, self.is_listed = commit, listed is not None
        self.file_names = listed or self._cache.file_names(commit)
        self._cause, self._remedy = _cause_and_remedy(error)
        if not constants.HF_HUB_OFFLINE:
            logging.getLogger("ggsmith").warning(
                f"{self.location}: {self._cause}, so the cached commit {commit[:8]} is used."
            )

    def has(self, name: str) -> bool:
        if name in self.file_names:
            return True
        if not self.is_listed and not self._cache.is_marked_absent(self.commit, name):
            if name in _USUAL_FILES:
                raise self.uncertainty(name)
            self.assumed_absent.add(name)
        return False

    def uncertainty(self, what: str) -> Error:
        return Error(
            f"{self.location}: {what} is not in the cache, and the hub could not say whether it exists "
            f"({self._cause}). {self._remedy} If the cached files are all, use the folder "
            f"{self._cache.snapshot(self.commit)}."
        )

    def names_in(self, folder: str) -> list[str]:
        return sorted(name for name in self.file_names if name.rpartition("/")[0] == folder)

    def tensors_in(self, name: str) -> list[Stored]:
        """Of a safetensors file. Unless it is in the cache, only its header is fetched, and values as they are read."""
        from huggingface_hub import parse_safetensors_file_metadata

        if name in self._cache.file_names(self.commit):
            return read_safetensors(self.require(name))
        with _reaching_hub(self.location, f"{self.location}: the header of {name} could not be downloaded"):
            header = _with_retries(
                self.location, lambda: parse_safetensors_file_metadata(self.location, name, revision=self.commit)
            )
        entries = {key: vars(entry) for key, entry in header.tensors.items()}
        tensors, fetch = tensors_of_header(entries, Path(self.location, name), 0), partial(self._data_of, name)
        return [_Remote(**vars(tensor), fetch=fetch) for tensor in tensors]

    def _data_of(self, name: str, count: int, start: int) -> bytes:
        """Bytes of a safetensors file, counted from the end of its header."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        def fetch(count: int, start: int) -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
            url = hf_hub_url(self.location, name, revision=self.commit)
            answer = get_session().get(url, headers=headers, timeout=HUB_TIMEOUT_SECONDS)
            hf_raise_for_status(answer)
            if len(answer.content) != count:
                raise ValueError(f"{len(answer.content)} bytes came for a range of {count}")
            return answer.content

        with _reaching_hub(self.location, f"{self.location}: a part of {name} could not be downloaded"):
            return _with_retries(self.location, lambda: fetch(count, 8 + int.from_bytes(fetch(8, 0), "little") + start))

    def _locate(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        if not self.has(name):
            return None
        # By commit: asked by branch, the client answers a failed request with the file of an older commit.
        with _reaching_hub(self.location, f"{self.location}: {name} is not in the cache, and could not be downloaded"):
            path = _with_retries(self.location, lambda: hf_hub_download(self.location, name, revision=self.commit))
        if self.is_listed and not self.files_used:
            self._cache.record(self._revision, self.commit, self.file_names)
        return Path(path)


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
