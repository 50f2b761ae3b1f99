"""Writes native/format/codebooks.inc from the `gguf` package, so that building the engine does not need it.

Run `python -m tools.engine.codebooks` if its test fails. native/format/codebooks.h says what an entry holds.
"""

import textwrap
from pathlib import Path

import gguf
import numpy as np

TABLE = Path(__file__).parents[2] / "native/format/codebooks.inc"
TYPES = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")  # IQ1_M has IQ1_S's


def _entries(name: str) -> list[int]:
    format_ = getattr(gguf.quants, name)
    format_.init_grid()
    codes = np.searchsorted(format_.grid_map, format_.grid.reshape(format_.grid_shape))
    return [sum(code << (i % 4 * 8 + i // 4 * 4) for i, code in enumerate(entry)) for entry in codes.tolist()]


def render() -> str:
    lists = {name: " ".join(f"{entry:#010x}," for entry in _entries(name)) for name in TYPES}
    return "/* Written by tools/engine/codebooks.py. */\n" + "".join(
        f"/* {name} */\n{textwrap.fill(entries, 120)}\n" for name, entries in lists.items()
    )


if __name__ == "__main__":
    TABLE.write_text(render())
