"""Embedders and rerankers. Each file here defines a family, and `common` has what they are made of."""

from ..discovery import defined_in
from .common.family import EncoderFamily

ENCODERS = {family.model_type: family for family in defined_in(__name__, EncoderFamily)}
