"""Interleaved M-RoPE, in which the pairs turn with a token's time, row and column by turns."""

import logging
from collections.abc import Sequence
from typing import Any

from ...checkpoint.config import Config
from ...gguf.writer import Metadata
from .rope import rope_settings
from .sizes import Sizes

SECTIONS_KEY = "rope.dimension_sections"
# In radians, over the whole context. Qwen3-VL's two slowest such pairs turn by 0.11 in 262,144 tokens.
NEGLIGIBLE_ANGLE = 0.125


def _warn_of_unturned_pairs(sizes: Sizes, rope: Config, pairs: int, rows: int, columns: int) -> None:
    """Past the row's and the column's sections, transformers turns their pairs with time. llama.cpp does not."""
    first = min(3 * rows + 1, 3 * columns + 2)
    if first < pairs and sizes.context * rope.real("rope_theta") ** (-first / pairs) > NEGLIGIBLE_ANGLE:
        logging.getLogger("ggsmith").warning(
            f"{rope.path}: with this mrope_section, llama.cpp leaves some RoPE pairs unturned, from pair {first} of "
            f"{pairs} on, so its answers will differ. ggsmith runs the file correctly."
        )


def _within_pairs(sections: list[int], pairs: int) -> list[int]:
    """transformers gives time every pair that is left, whatever its section says. GGUF has a fourth section."""
    rows, columns = min(sections[1], (pairs + 1) // 3), min(sections[2], pairs // 3)
    return [pairs - rows - columns, rows, columns, 0]


def interleaved_sections(sizes: Sizes, rotated: int, default: Sequence[int]) -> Metadata:
    rope, pairs = rope_settings(sizes.config), rotated // 2
    given = rope.get("mrope_section", list(default))
    if not isinstance(given, list) or len(given) != 3 or not all(type(each) is int and each >= 0 for each in given):
        raise rope.refusal("mrope_section", "Set it to three whole numbers.")
    sections = _within_pairs(given, pairs)
    _warn_of_unturned_pairs(sizes, rope, pairs, sections[1], sections[2])
    return {SECTIONS_KEY: sections}


def settle_sections(keys: dict[str, Any], sizes: Sizes) -> None:
    """Other converters copy sections that are longer than the head."""
    sections, rotated = keys.get(SECTIONS_KEY), keys["rope.dimension_count"]
    are_counts = isinstance(sections, list) and len(sections) == 4 and isinstance(sections[0], int)
    if are_counts and isinstance(rotated, int) and 2 * sum(keys[SECTIONS_KEY]) > rotated:
        keys[SECTIONS_KEY] = _within_pairs(keys[SECTIONS_KEY], rotated // 2)
