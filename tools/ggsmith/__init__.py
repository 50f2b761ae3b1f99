"""Converts Hugging Face checkpoints to GGUF, and runs them. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Error",
    "Model",
    "Prompt",
    "Sampling",
    "audit",
    "compare",
    "convert",
    "edit",
    "imatrix",
    "info",
    "inspect",
    "quantize",
    "verify",
]

if TYPE_CHECKING:
    from ._api import (
        Error,
        Model,
        Prompt,
        Sampling,
        audit,
        compare,
        convert,
        edit,
        imatrix,
        info,
        inspect,
        quantize,
        verify,
    )
else:
    # The names are imported on first use, because the build imports `_toolchain` before there is an engine.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("._api", __name__), name)

    def __dir__():
        return sorted([*globals(), *__all__])
