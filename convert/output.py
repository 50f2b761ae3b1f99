"""An output file that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .._errors import Error


def check_output(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise Error(f"{path} exists and is not a regular file. Choose another output.")
    if any(path.samefile(each) for each in inputs):
        raise Error(f"{path} is one of the inputs. Choose another output.")
    if not force:
        raise Error(f"{path} exists. Pass --force to replace it, or choose another output.")


@contextmanager
def whole_file(path: Path, size: int, force: bool) -> Iterator[BinaryIO]:
    """Yields a zeroed file of this size, which takes the name `path` only if the block finishes."""
    partial = path.with_name(f".ggsmith-{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise Error(f"{path} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB. Free some space.")
        with partial.open("xb") as file:
            try:
                file.truncate(size)
                yield file
                file.flush()
                os.fsync(file.fileno())
                check_output(path, force)  # it may have appeared meanwhile
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror}. Choose another output, or free some space.") from None
