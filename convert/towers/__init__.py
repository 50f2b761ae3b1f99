"""Vision models. A family says where its text model's config is, and what goes into its projector file."""

from .idefics import IDEFICS3
from .llava import LLAVA
from .minicpm import MINICPM_V
from .qwen import QWEN2_VL

VISION_FAMILIES = (LLAVA, QWEN2_VL, IDEFICS3, MINICPM_V)
VISION_TYPES = {name: family for family in VISION_FAMILIES for name in family.model_types}
