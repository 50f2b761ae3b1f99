"""Interleaved M-RoPE, in which the pairs turn with a token's time, row and column by turns."""

import logging
from collections.abc import Sequence

from ...checkpoint.config import Config
from ...gguf.writer import Metadata
from .sizes import Sizes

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


def interleaved_sections(sizes: Sizes, rope: Config, rotated: int, default: Sequence[int]) -> Metadata:
    """transformers gives time every pair that is left, whatever its section says. GGUF has a fourth section."""
    sections, pairs = rope.get("mrope_section", list(default)), rotated // 2
    if not isinstance(sections, list) or len(sections) != 3 or any(type(n) is not int or n < 0 for n in sections):
        raise rope.refusal("mrope_section", f"Set it to three whole numbers that add up to {pairs}.")
    rows, columns = (min(sections[axis], len(range(axis, pairs, 3))) for axis in (1, 2))
    _warn_of_unturned_pairs(sizes, rope, pairs, rows, columns)
    adds_up = sum(sections) == pairs and 3 * sections[0] >= pairs
    return {"rope.dimension_sections": [*sections, 0] if adds_up else [pairs - rows - columns, rows, columns, 0]}
