"""Converts Hugging Face checkpoints to GGUF, and runs them. The names in `__all__` are the whole public API."""

from ._auditing import audit
from ._converting import compare, convert, imatrix, quantize, verify
from ._errors import Error
from ._model import Model
from ._native import info, inspect
from ._prompts import Prompt
from ._sampling import Sampling

__all__ = [
    "Error",
    "Model",
    "Prompt",
    "Sampling",
    "audit",
    "compare",
    "convert",
    "imatrix",
    "info",
    "inspect",
    "quantize",
    "verify",
]
