"""Loads the engine, and turns its failures into exceptions. Every call releases the GIL."""

import contextlib
import ctypes
import functools
import json
import os
from typing import Any, TypeVar

from .._errors import Error, whole
from . import locations
from .header import HEADER

_Result = TypeVar("_Result")


class _Library(ctypes.CDLL):
    """Gives each function its signature from the header, when it is first used."""

    def __getitem__(self, name: str) -> Any:
        function = super().__getitem__(name)
        function.restype, function.argtypes = HEADER.signature(name)
        return function


@functools.cache
def library() -> ctypes.CDLL:
    folder = locations.engine_folder() / "lib"
    try:
        loaded = _Library(str(folder / "libggsmith.so"))
    except OSError as error:
        raise Error(f"{error}. Install ggsmith again, or run `scons` in its checkout.") from None
    # SYCL's runtime may need a newer C++ library than the system's, which NumPy would load first.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(folder / "libggsmith-sycl.so"))
    return loaded


def text_at(address: int) -> str:
    return os.fsdecode(ctypes.string_at(address))


def last_error() -> str:
    return text_at(library().gs_error())


def checked(result: _Result | None) -> _Result:
    """Raises the library's message if a call returned NULL, false or -1."""
    if result is None or result is False or result == -1:
        raise Error(last_error())
    return result


def take_json(address: int | None) -> dict[str, Any]:
    """Reads and frees the result of a gs_describe_* function."""
    text = ctypes.string_at(checked(address))
    library().gs_free(ctypes.c_char_p(address))
    return dict(json.loads(text))


def version() -> str:
    return text_at(library().gs_version())


def variant() -> str:
    """The CPU variant in use. It is an error if none can be."""
    return text_at(checked(library().gs_variant()))


def thread_count(given: int | None) -> int:
    count = given or library().gs_default_threads()
    return whole("the number of threads", count, 1, HEADER.constant("GS_MAX_THREADS"))


def info() -> dict[str, Any]:
    """This CPU, the variants that are present and the chosen one, and the devices."""
    return take_json(library().gs_describe_system())


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A GGUF file's metadata and tensors, whether or not the engine can run it."""
    return take_json(library().gs_describe_file(os.fsencode(path)))
