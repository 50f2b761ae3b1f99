"""The public names. The functions that convert, check and audit files import what they need on use."""

from .._binding.library import info, inspect
from .._errors import Error
from .._generate.sampling import Sampling
from .auditing import audit
from .converting import compare, convert, edit, imatrix, quantize, verify
from .model import Model, Prompt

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
