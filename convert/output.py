"""Output files: their names, and how they appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .._errors import Error, cause_and_remedy
from .._names import part_names, unsplit_name
from .options import FilePath


def output_path(given: FilePath | None, default_name: str, type_name: str | None = None) -> Path:
    """A folder gets the default name. The placeholders for the type are convert_hf_to_gguf.py's."""
    text = os.fspath(given or "./")
    if text.endswith(os.sep) or Path(text).is_dir():
        return Path(text, default_name)
    name = Path(text).name
    if type_name:
        for placeholder in ("{}", "{ftype}", "{outtype}"):
            name = name.replace(placeholder, type_name).replace(placeholder.upper(), type_name.upper())
    return Path(text).with_name(name)


def check_output(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise Error(f"{path} exists and is not a regular file. Choose another output.")
    if any(path.samefile(each) for each in inputs):
        raise Error(f"{path} is one of the inputs. Choose another output.")
    if not force:
        raise Error(f"{path} exists. Pass --force to replace it, or choose another output.")


def remove_other_splits(written: Collection[Path], inputs: Collection[Path]) -> None:
    """Removes what is left of an older model of this name that had another number of parts. Inputs stay."""
    first = next(iter(written))
    model_name = f"{unsplit_name(first.name).removesuffix('.gguf')}.gguf"
    for old in first.parent.iterdir():
        is_same_model = unsplit_name(old.name) == model_name
        if is_same_model and old not in written and old.is_file() and not any(map(old.samefile, inputs)):
            old.unlink()


def _ending(path: Path, number: int) -> str:
    if len(part_names(path.name)) == 1:
        return f"-{number}.partial"
    part_ending = path.name[-len("-00001-of-00002.gguf") :]
    return f".partial{part_ending}"


def _hidden_work(folder: Path) -> str:
    """A conversion that is killed leaves files which `ls` does not show."""
    found = sorted([*folder.glob(".ggsmith-*.partial*"), *folder.glob(".*.calibration")])
    if not found:
        return ""
    size = sum(file.stat().st_blocks * 512 for path in found for file in (path, *path.rglob("*")))
    names = ", ".join(map(str, found[:3])) + (f" and {len(found) - 3} more like them" if found[3:] else "")
    return f" Unfinished conversions hold {size / 1e6:,.0f} MB in {names}; delete what is not running."


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def whole_files(sizes: Mapping[Path, int], force: bool) -> Iterator[list[Path]]:
    """Yields zeroed files of these sizes, in one folder. They all take their names, and only if nothing raises.

    None is left open, since a model may have more parts than a process may have open files.
    """
    first, size = next(iter(sizes)), sum(sizes.values())
    token = secrets.token_hex(4)  # a split model's parts keep their endings, so that they can be verified
    partials = {path: path.with_name(f".ggsmith-{token}{_ending(path, number)}") for number, path in enumerate(sizes)}
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if (free := shutil.disk_usage(first.parent).free) < size and os.access(first.parent, os.W_OK):
                raise Error(
                    f"{first} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB. "
                    f"Free some space, or choose another disk.{_hidden_work(first.parent)}"
                )
            for path, partial in partials.items():
                with partial.open("xb") as file:
                    stack.callback(partial.unlink, missing_ok=True)
                    file.truncate(sizes[path])
            yield list(partials.values())
            for partial in partials.values():
                _sync(partial)
            for path in sizes:
                check_output(path, force)  # it may have appeared meanwhile
            for path, partial in reversed(partials.items()):  # the first one is what a build waits for
                partial.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        hidden = _hidden_work(first.parent) if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise Error(f"{first} cannot be written: {cause_and_remedy(error)}{hidden}") from None


def write_bytes(path: Path, content: bytes, force: bool) -> None:
    with whole_files({path: len(content)}, force) as (partial,):
        partial.write_bytes(content)
