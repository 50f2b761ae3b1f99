"""Where a checkpoint's files come from: a folder, or a model on the hub."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..._errors import Error
from .json_text import REMEDY_WEB_PAGE, parse_json

LARGEST_TEXT_FILE = 256 << 20
REMEDY_DAMAGED = "Download or save the checkpoint again."  # for bytes that were lost or changed on their way
REMEDY_MISWRITTEN = "Save the checkpoint again with save_pretrained, or use another one."  # a new copy is the same


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def refuse_web_page(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise Error(f"{path} is not a {path.suffix[1:]} file, but an HTML page. {REMEDY_WEB_PAGE}")


def read_text(path: Path) -> str:
    try:
        return checked_path(path).read_text("utf-8-sig")
    except UnicodeError as error:
        raise Error(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(checked_path(path).read_bytes(), path)
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object. {REMEDY_MISWRITTEN}")
    return content


def checked_path(path: Path) -> Path:
    """Of a file that is read whole."""
    if (size := path.stat().st_size) > LARGEST_TEXT_FILE:
        raise Error(f"{path} has {size} bytes; the limit is {LARGEST_TEXT_FILE}. Check that it is the right file.")
    refuse_lfs_pointer(path)
    return path


def whole_numbers(values: Iterable[Any]) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"{values!r:.80} should be whole numbers")
    return tuple(values)


@contextmanager
def expecting_layout(path: Path | str) -> Iterator[None]:
    """Blames the file when code that walks its JSON meets a missing field or one of the wrong type."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise Error(f"{path} is not laid out as transformers saves it: {cause}. {REMEDY_MISWRITTEN}") from None


class Folder:
    def __init__(self, location: str) -> None:
        self.location = location
        self.name = Path(os.path.abspath(location)).name  # noqa: PTH100 - a link keeps the name that it was given by
        self.files_used: set[Path] = set()
        self.assumed_absent: set[str] = set()  # files that were asked for, and that may exist on a hub out of reach
        self.spares_downloads = False  # for a dry run: of a hub model's weights, only the headers are fetched

    def _locate(self, name: str) -> Path | None:
        path = Path(self.location, name)
        return path if path.is_file() else None

    def find(self, name: str) -> Path | None:
        if path := self._locate(name):
            self.files_used.add(path)
        return path

    def require(self, name: str, remedy: str = "Put that file beside the others.") -> Path:
        if path := self.find(name):
            return path
        if name in self.assumed_absent:
            raise self.uncertainty(name)
        raise Error(f"{self.location} has no {name}. {remedy}")

    def has(self, name: str) -> bool:
        return Path(self.location, name).is_file()

    def uncertainty(self, what: str) -> Error:
        """For something that was assumed absent, and that cannot be done without."""
        return Error(f"{self.location} has no {what}.")

    def names_in(self, folder: str) -> list[str]:
        return sorted(f"{folder}/{path.name}" for path in Path(self.location, folder).glob("*"))


class Overlay(Folder):
    """An adapter's files, and its base's where it has none of the name."""

    def __init__(self, top: Folder, base: Folder) -> None:
        super().__init__(top.location)
        self._top, self._base = top, base

    def _locate(self, name: str) -> Path | None:
        return self._top.find(name) or self._base.find(name)


class Subfolder(Folder):
    """The part of a checkpoint whose names start with `prefix`, which ends in a slash."""

    def __init__(self, whole: Folder, prefix: str) -> None:
        super().__init__(f"{whole.location}/{prefix[:-1]}")
        self._whole, self._prefix, self.name = whole, prefix, whole.name

    def _locate(self, name: str) -> Path | None:
        return self._whole.find(self._prefix + name)

    def has(self, name: str) -> bool:
        return self._whole.has(self._prefix + name)
