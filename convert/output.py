"""Output files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from .._errors import Error
from .._names import part_names


def check_output(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise Error(f"{path} exists and is not a regular file. Choose another output.")
    if any(path.samefile(each) for each in inputs):
        raise Error(f"{path} is one of the inputs. Choose another output.")
    if not force:
        raise Error(f"{path} exists. Pass --force to replace it, or choose another output.")


def _ending(path: Path, number: int) -> str:
    if len(part_names(path.name)) == 1:
        return f"-{number}.partial"
    part_ending = path.name[-len("-00001-of-00002.gguf") :]
    return f".partial{part_ending}"


@contextmanager
def whole_files(sizes: Mapping[Path, int], force: bool) -> Iterator[list[BinaryIO]]:
    """Yields zeroed files of these sizes, in one folder. They all take their names, and only if nothing raises."""
    first, size = next(iter(sizes)), sum(sizes.values())
    token = secrets.token_hex(4)  # a split model's parts keep their endings, so that they can be verified
    partials = {path: path.with_name(f".ggsmith-{token}{_ending(path, number)}") for number, path in enumerate(sizes)}
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(first.parent).free) < size:
            raise Error(f"{first} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB. Free some space.")
        with ExitStack() as stack:
            files: list[BinaryIO] = []
            for path, partial in partials.items():
                stack.callback(partial.unlink, missing_ok=True)
                files.append(stack.enter_context(partial.open("xb")))
                files[-1].truncate(sizes[path])
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            for path in sizes:
                check_output(path, force)  # it may have appeared meanwhile
            for path, partial in reversed(partials.items()):  # the first one is what a build waits for
                partial.replace(path)
    except OSError as error:
        raise Error(
            f"{first} cannot be written: {error.strerror}. Choose another output, or free some space."
        ) from None
