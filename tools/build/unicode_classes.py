"""Writes native/format/unicode_classes.inc by asking `tokenizers` about every character.

Python's own tables follow the interpreter's Unicode version, and token ids must follow that library's instead.
Run `python -m tools.build.unicode_classes` after an upgrade that makes its test fail.
"""

import textwrap
from pathlib import Path

from tokenizers import Regex, pre_tokenizers

TABLE = Path(__file__).parents[2] / "native/format/unicode_classes.inc"

# The bits of native/format/splitter.c.
LETTER, NUMBER, BLANK, NEWLINE, SYMBOL, DIGIT = (1 << bit for bit in range(6))


def render() -> str:
    everything = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    classes = dict.fromkeys(everything, SYMBOL)
    for members, bit in ((r"\p{L}", LETTER), (r"\p{N}", NUMBER), (r"\s", BLANK), (r"\r\n", NEWLINE)):
        for run, _ in pre_tokenizers.Split(Regex(f"[^{members}]+"), "removed").pre_tokenize_str(everything):
            classes.update(dict.fromkeys(run, bit))
    for piece, _ in pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("aa".join(everything)):
        if len(piece) == 1:
            classes[piece] |= DIGIT
    runs, previous = [], None
    for character, bits in classes.items():
        if bits != previous:
            runs.append(f"{ord(character) << 8 | bits:#x},")
        previous = bits
    return f"/* Written by tools/build/unicode_classes.py. */\n{textwrap.fill(' '.join(runs), 120)}\n"


if __name__ == "__main__":
    TABLE.write_text(render())
