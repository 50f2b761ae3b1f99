"""Text models. Each file here defines one family, and `common` has what they are made of."""

from ..discovery import defined_in
from .common.family import Family

FAMILIES = defined_in(__name__, Family)
MODEL_TYPES = sorted(name for family in FAMILIES for name in (family.model_type, family.wrapper_type) if name)
