"""Vision models. Each says where its text model's config is, and what goes into its projector file."""

from ..checkpoint.config import Config
from ..discovery import defined_in
from .common.family import VisionFamily

_FAMILIES = list(defined_in(__name__, VisionFamily))
VISION_TYPES = tuple(dict.fromkeys(name for family in _FAMILIES for name in family.model_types))


def vision_family_of(config: Config) -> VisionFamily | None:
    """None for a text model, and for a vision model that was saved without its tower."""
    named = (family for family in _FAMILIES if config.get("model_type") in family.model_types)
    return next((family for family in named if family.has_tower(config)), None)
