"""The public names. The functions that convert, check and audit files import what they need on use."""

from .._binding.native import info, inspect
from .._errors import Error
from .._generate.model import Model
from .._generate.prompts import Prompt
from .._generate.sampling import Sampling
from .auditing import audit
from .converting import compare, convert, imatrix, quantize, verify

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
