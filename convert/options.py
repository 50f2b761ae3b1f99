"""The choices that `convert` and `quantize` share."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from .._errors import Error

FilePath = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its total

COMPARED_CHUNKS = 16
MOST_USUAL_CHUNKS = 64  # to calibrate on, unless more are asked for
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True, kw_only=True)
class Options:
    tensor_types: Sequence[str] = ()  # PATTERN=TYPE
    pure: bool = False
    imatrix: FilePath | None = None
    included: Sequence[str] = ()  # parts of the names of the tensors that the imatrix is for
    excluded: Sequence[str] = ()
    calibrate: FilePath | None = None
    chunks: int | None = None  # the most to calibrate on; by default as many as the model can use
    parse_special: bool = False  # whether control tokens count as such in the text to calibrate on
    size: str | int | None = None
    split_max_size: str | int | None = None
    split_max_tensors: int | None = None
    no_tensor_first_split: bool = False
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.imatrix and self.calibrate:
            raise _conflict("--imatrix", "--calibrate")
        if self.scheduler and self.calibrate:
            raise _conflict("--scheduler", "--calibrate")
        if self.included and self.excluded:
            raise _conflict("--include-weights", "--exclude-weights")
        if self.parse_special and not self.calibrate:
            raise Error("--parse-special is for the text of --calibrate. Give one, or leave it out.")
        if (self.chunks is not None and self.chunks < 1) or (self.split_max_tensors or 0) < 0:
            raise Error("--chunks and --split-max-tensors cannot be that low. Give 1 or more.")
        for size in (self.size, self.split_max_size):
            byte_count(size or 0)  # which refuses what is not a size

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Takes those that have its names, and are not None."""
        given = {field.name: value for field in fields(cls) if (value := arguments.get(field.name)) is not None}
        if arguments.get("dry_run") and given.get("size"):
            raise Error("--size chooses the types by running the model. Leave out --dry-run.")
        return cls(**given)

    @property
    def size_label(self) -> str:
        """What stands for the type in a file's name, with --size."""
        return str(self.size or "").replace(" ", "")


def _conflict(first: str, second: str) -> Error:
    return Error(f"{first} and {second} do not go together. Leave out one.")


def byte_count(size: str | int) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())):
        raise Error(f"{size!r} is not a size. Give one such as 900MB, 4.5G or 2GiB.")
    number, prefix, is_binary = found.groups()
    return int(Fraction(number) * (1024 if is_binary else 1000) ** _POWERS.get(prefix, 0))
