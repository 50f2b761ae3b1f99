import os
from collections.abc import Iterable
from typing import Any


def listed(given: str | os.PathLike[str] | Iterable[Any]) -> list[Any]:
    """One string or path counts as a list of one. Python would take it for a list of its letters."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)
