"""Models that no list has: finds the families whose tensors fit, for `convert --like`."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._errors import Error
from .checkpoint.config import Config
from .checkpoint.tensor import Weights
from .decoder import Decoder
from .families import FAMILIES
from .families.common.family import Family

LIKE_KEY = "general.ggsmith.like"  # the family that the file was made as, which `verify` and `compare` then take too
MOST_OTHERS_NAMED = 4


def family_named(model_type: str) -> Family:
    families = {family.model_type: family for family in FAMILIES}
    if model_type not in families:
        raise Error(
            f"--like takes a text model's type, not {model_type!r:.80}. Use one of: {', '.join(sorted(families))}."
        )
    return families[model_type]


def like_in(metadata: Mapping[str, Any]) -> str | None:
    return str(metadata[LIKE_KEY]) if LIKE_KEY in metadata else None


def _tried(family: Family, config: Config) -> Decoder | None:
    """None if the family refuses the config. Its warnings are not about any file."""
    logger = logging.getLogger("ggsmith")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return Decoder(config, None, {}, (), family)
    except Error:
        return None
    finally:
        logger.disabled = was_disabled


def notices(family: Family, config: Config, name: str, value: float) -> bool:
    """Whether the family would write other keys, or refuse, if the field had this value."""
    usual, changed = _tried(family, config), _tried(family, replace(config, fields=config.fields | {name: value}))
    return not (usual and changed and usual.metadata == changed.metadata)


def _rank(family: Family, config: Config) -> tuple[int, bool]:
    """The best reads most of the config's numbers. Among equals, Llama's architecture assumes least."""
    numbers = {name: value for name, value in config.fields.items() if type(value) in (int, float)}
    return -sum(
        notices(family, config, name, value / 2) for name, value in numbers.items()
    ), family.architecture != "llama"


def advice_on(config: Config, stored: Weights, location: str) -> str | None:
    """Only the tensors' names and shapes are looked at."""
    fitting = [family for family in FAMILIES if (decoder := _tried(family, config)) and decoder.fits(stored)]
    if not fitting:
        return None
    best, *others = (family.model_type for family in sorted(fitting, key=lambda family: _rank(family, config)))
    also = f" (and {', '.join(others[:MOST_OTHERS_NAMED])})" if others else ""
    return (
        f"Its tensors fit {best}{also}. Try `ggsmith convert {shlex.quote(location)} --like {best}`, which keeps the "
        "file only if it answers as transformers' own model does."
    )
