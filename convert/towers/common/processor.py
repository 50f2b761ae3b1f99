"""An image processor's settings: where they are saved, and those that all families share."""

import logging
from collections.abc import Mapping
from typing import Any

from ...._binding.header import HEADER
from ...checkpoint.config import Config, optional_config
from ...checkpoint.source import Folder
from .projector import Projector

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # by Pillow's numbers
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALF_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
MAX_SIDE = HEADER.constant("GS_MAX_VIEW_SIDE")
MAX_PIXELS = HEADER.constant("GS_MAX_PIXELS")


def saved_processor(source: Folder) -> Config:
    """transformers 5 keeps it inside the whole processor's file."""
    inner = optional_config(source, "processor_config.json").section("image_processor")
    saved = inner if inner.fields else optional_config(source, "preprocessor_config.json")
    if not saved.fields:
        logging.getLogger("ggsmith").warning(
            f"{source.location} has no preprocessor_config.json, so pictures get its family's usual preparation."
        )
    return saved


def with_defaults(saved: Config, defaults: Mapping[str, Any]) -> Config:
    return Config(
        saved.path,
        {**defaults, **{name: value for name, value in saved.fields.items() if value is not None}},
        saved.aliases,
    )


def check_shape(settings: Config, shape: Mapping[str, int]) -> None:
    """The processor must cut and merge patches as the tower does."""
    for name, value in shape.items():
        if settings.get(name) != value:
            raise settings.refusal(name, f"Set it to the tower's, {value}.")


def _colours(settings: Config, name: str, lowest: float) -> list[float]:
    value = settings.get(name)
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(type(each) in (int, float) and lowest <= each <= 1000 for each in values):
        raise settings.refusal(name, f"Set it to three numbers from {lowest:g} to 1000.")
    return list(map(float, values))


def describe_colours(projector: Projector, settings: Config) -> None:
    """GGUF divides by 255, so any other rescaling moves into the mean and the deviation."""
    projector.processor = settings
    if not settings.flag("do_resize", True):
        raise settings.refusal("do_resize", "GGUF cannot express that. Use a processor that resizes.")
    factor = 255 * (settings.real("rescale_factor", 1 / 255, highest=1) if settings.flag("do_rescale", True) else 1)
    normalizes = settings.flag("do_normalize", True)
    mean = _colours(settings, "image_mean", -1000) if normalizes else [0.0] * 3
    deviation = _colours(settings, "image_std", 1e-3) if normalizes else [1.0] * 3
    projector.set(
        "clip.vision", {"image_mean": [x / factor for x in mean], "image_std": [x / factor for x in deviation]}
    )
    projector.set("clip.ggsmith", {"resample": settings.count("resample", BICUBIC, BICUBIC)})
