"""RoPE settings, in the layouts of transformers 4 and 5."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config import Config
from ..tensor import Tensor, computed
from ..writer import Metadata


def _llama3_divisors(rope: Config, base: float, head_size: int, context: int) -> NDArray[Any]:
    """Pairs that turn often in the original context keep their speed, slow ones get `factor`, the rest a blend."""
    factor, low, high = rope.real("factor"), rope.real("low_freq_factor"), rope.real("high_freq_factor")
    if high < low:
        raise rope.refusal("high_freq_factor", f"Set it to at least low_freq_factor, {low:g}.")
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope.real("original_max_position_embeddings", context) * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-30), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / factor))


def describe_rope(config: Config, head_size: int, context: int) -> tuple[Metadata, list[Tensor]]:
    """The keys lack the architecture's prefix."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for holder in (rope, config):
        if holder.real("partial_rotary_factor", 1) != 1:
            raise holder.refusal("partial_rotary_factor", "Use a model that rotates whole heads.")
    base = (rope if rope.get("rope_theta") is not None else config).real("rope_theta")
    metadata: Metadata = {"rope.dimension_count": head_size, "rope.freq_base": base}
    kind_field = "rope_type" if rope.get("rope_type") is not None else "type"
    match rope.get(kind_field, "default"):
        case "default":
            return metadata, []
        case "linear":
            return metadata | {"rope.scaling.type": "linear", "rope.scaling.factor": rope.real("factor")}, []
        case "llama3":
            divisors = _llama3_divisors(rope, base, head_size, context)
            return metadata, [computed("rope_freqs.weight", divisors, f"{config.path}: the RoPE scaling")]
    raise rope.refusal(kind_field, "Use a model with default, linear or llama3 RoPE scaling.")
