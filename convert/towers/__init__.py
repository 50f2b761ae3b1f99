"""Vision models. Each says where its text model's config is, and what goes into its projector file."""

from ..discovery import defined_in
from .common.family import VisionFamily

VISION_TYPES = {name: family for family in defined_in(__name__, VisionFamily) for name in family.model_types}
