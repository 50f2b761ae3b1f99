"""LoRA adapters, which a context applies."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real

from .._errors import Error
from .handles import Handle, ModelHandle
from .library import library

_Path = str | os.PathLike[str]
# One file, or several. Each has the scale 1, unless it is given another.
Adapters = _Path | Mapping[str, float] | Mapping[os.PathLike[str], float] | Iterable[_Path | tuple[_Path, float]]


class AdapterHandle(Handle):
    """It is closed with its model."""

    def __init__(self, model: ModelHandle, path: _Path) -> None:
        with model.lock:
            pointer = library().gs_adapter_open(model.pointer, os.fsencode(path))
            super().__init__(model.path, pointer, library().gs_adapter_close, [model])


def _path_and_scale(item: object) -> tuple[_Path, float]:
    match item:
        case str() | os.PathLike():
            return _path_and_scale((item, 1))
        case ("", _):
            raise Error("an adapter's name is empty. Give its GGUF file.")
        case (str() | os.PathLike() as path, Real() as scale):
            return path, float(scale)
    raise Error(f"{item!r:.80} is not an adapter. Give its GGUF file, or a pair of that and a scale.")


def open_adapters(model: ModelHandle, given: Adapters | None) -> list[tuple[Handle, float]]:
    items: Iterable[object] = [] if given is None else [given]
    if isinstance(given, Iterable) and not isinstance(given, str):
        items = given.items() if isinstance(given, Mapping) else given
    return [(AdapterHandle(model, path), scale) for path, scale in map(_path_and_scale, items)]
