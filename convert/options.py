"""The choices that `convert` and `quantize` share."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from .._errors import Error

FilePath = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its total

CALIBRATION_CHUNKS = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    tensor_types: Sequence[str] = ()  # PATTERN=TYPE
    pure: bool = False
    imatrix: FilePath | None = None
    included: Sequence[str] = ()  # parts of the names of the tensors that the imatrix is for
    excluded: Sequence[str] = ()
    calibrate: FilePath | None = None
    chunks: int = CALIBRATION_CHUNKS
    size: str | int | None = None
    split_max_size: str | int | None = None
    split_max_tensors: int | None = None
    no_tensor_first_split: bool = False
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for first, second, both in (
            ("--imatrix", "--calibrate", self.imatrix and self.calibrate),
            ("--scheduler", "--calibrate", self.scheduler and self.calibrate),
            ("--include-weights", "--exclude-weights", self.included and self.excluded),
        ):
            if both:
                raise Error(f"{first} and {second} do not go together. Leave out one.")
        if self.chunks < 1 or (self.split_max_tensors or 0) < 0:
            raise Error("--chunks and --split-max-tensors cannot be that low. Give 1 or more.")
        byte_count(self.size or 0), byte_count(self.split_max_size or 0)


def byte_count(size: str | int) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())):
        raise Error(f"{size!r} is not a size. Give one such as 900MB, 4.5G or 2GiB.")
    return int(Fraction(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
