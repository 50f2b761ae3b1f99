"""Fills in the names in braces that a recipe's options may hold."""

import re
from collections.abc import Mapping
from pathlib import Path

from ..._errors import Error
from .. import extensions
from ..cpus import Variant
from .recipe import Recipe

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.+-]+)\}")  # ${NAME} is Make's or CMake's own


def _bare(name: str) -> str:
    """sse4.2, sse4_2 and SSE42 are one feature."""
    return re.sub(r"[._-]", "", name.lower())


_FEATURES = {_bare(name): each for each in extensions.EVERY_FEATURE for name in (each.name, each.kernel_name) if name}


def options_for(recipe: Recipe, variant: Variant, flags: list[str], trees: Mapping[str, Path]) -> list[str]:
    texts = {"variant": variant.name, "flags": " ".join(flags)}
    texts |= {f"sources.{name}": str(tree.resolve()) for name, tree in trees.items()}

    def value(found: re.Match[str]) -> str:
        if found[1] in texts:
            return texts[found[1]]
        if _bare(found[1]) not in _FEATURES:
            names = [*texts, *(feature.name for feature in extensions.EVERY_FEATURE)]
            raise Error(f"{recipe.where} has {found[0]} in its options. Use one of: {', '.join(names)}.")
        return "ON" if _FEATURES[_bare(found[1])] in extensions.of(variant) else "OFF"

    return [_PLACEHOLDER.sub(value, option) for option in recipe.options]
