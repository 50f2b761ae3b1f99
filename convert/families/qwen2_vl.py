"""The text model of Qwen2-VL and Qwen2.5-VL."""

from dataclasses import replace

from ..checkpoint.config import Config
from .common.family import Description
from .common.parts import require_even_split
from .common.rope import kind_field, rope_settings
from .common.sizes import Sizes
from .qwen2 import QWEN2, describe_qwen


def _describe(sizes: Sizes) -> Description:
    """M-RoPE shares the pairs out among time, row and column. GGUF has a fourth section."""
    require_even_split(sizes)
    rope = rope_settings(sizes.config)
    sections = rope.get("mrope_section", [16, 24, 24])
    are_counts = isinstance(sections, list) and all(type(pairs) is int and pairs >= 0 for pairs in sections)
    if not are_counts or len(sections) != 3 or 2 * sum(sections) != sizes.head:
        raise rope.refusal("mrope_section", f"Set it to three whole numbers that add up to {sizes.head // 2}.")
    if rope.get(kind_field(rope)) == "mrope":
        rope = Config(rope.path, rope.fields | {"rope_type": "default"})
    keys, tensors = describe_qwen(sizes, rope)
    return keys | {"rope.dimension_sections": [*sections, 0]}, tensors


QWEN2_VL_TEXT = replace(
    QWEN2,
    architecture="qwen2vl",
    model_type="qwen2_vl_text",
    describe=_describe,
    defaults={
        **QWEN2.defaults,
        "vocab_size": 152064,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
    },
)
