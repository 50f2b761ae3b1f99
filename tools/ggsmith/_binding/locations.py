"""An installed package carries the engine. An editable one uses its checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_CARRIED = _PACKAGE / "_engine"


def engine_folder() -> Path:
    return _CARRIED if _CARRIED.is_dir() else _PACKAGE.parents[1] / "build"


def header_path() -> Path:
    """A checkout's is there before anything is built."""
    folder = _CARRIED if _CARRIED.is_dir() else _PACKAGE.parents[1] / "native"
    return folder / "include/ggsmith.h"
