"""Finds the families and towers in their folders, so that there is no list of them to keep."""

import importlib
import pkgutil
from typing import TypeVar

Definition = TypeVar("Definition")


def defined_in(package_name: str, kind: type[Definition]) -> list[Definition]:
    """Every value of this class at the top level of the package's files, once each. Subfolders are left out."""
    found: list[Definition] = []
    for file in pkgutil.iter_modules(importlib.import_module(package_name).__path__):
        if file.ispkg:
            continue
        module = importlib.import_module(f"{package_name}.{file.name}")
        for value in vars(module).values():
            if isinstance(value, kind) and value not in found:  # a file may import the one that it builds on
                found.append(value)
    return found
