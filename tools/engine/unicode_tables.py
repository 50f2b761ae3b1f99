"""Writes native/tokens/unicode_tables.inc by asking `tokenizers` about every character.

Python's own tables follow the interpreter's Unicode version, and token ids must follow that library's instead. Python
supplies only what Unicode promises never to change, for the characters that the library knows.
Run `python -m tools.engine.unicode_tables` after an upgrade that makes its test fail.
"""

import textwrap
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

TABLE = Path(__file__).parents[2] / "native/tokens/unicode_tables.inc"

# In the order of their bits in unicode.h.
CLASSES = (r"\p{Lu}\p{Lt}", r"\p{Ll}", r"\p{Lm}\p{Lo}", r"\p{M}", r"\p{N}", r"\s", r"\r\n", r"\p{P}\p{S}")
OTHER, DIGIT, WORD = 1 << 8, 1 << 9, 1 << 10
LOWEST_MARK, HIGHEST_MARK = "\u0334", "\u0345"  # by combining class


def _runs(values: dict[str, int]) -> Iterator[int]:
    previous = None
    for character, value in values.items():
        if value != previous:
            yield ord(character) << 11 | value
        previous = value


def _word_characters(everything: str) -> set[str]:
    """Those after which an added token with single_word is not found."""
    tokenizer = Tokenizer(models.WordLevel({"unknown": 0}, "unknown"))
    tokenizer.add_tokens([AddedToken("<word>", single_word=True, normalized=False)])
    words = set(everything)
    for start in range(0, len(everything), 64):
        text = "".join(f"{character}<word> " for character in everything[start : start + 64])
        found = tokenizer.encode(text)
        words -= {text[at - 1] for id_, (at, _) in zip(found.ids, found.offsets, strict=True) if id_}
    return words


def _classes(everything: str) -> dict[str, int]:
    classes = dict.fromkeys(everything, OTHER)
    for bit, members in enumerate(CLASSES):
        for run, _ in pre_tokenizers.Split(Regex(f"[^{members}]+"), "removed").pre_tokenize_str(everything):
            classes.update(dict.fromkeys(run, 1 << bit))
    for piece, _ in pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("aa".join(everything)):
        if len(piece) == 1:
            classes[piece] |= DIGIT
    for character in _word_characters(everything):
        classes[character] |= WORD
    return classes


def _combining_class(character: str) -> int:
    """A mark that the library knows lets it sort the marks on its two sides."""
    known = unicodedata.combining(character)
    return known and known * (
        normalizers.NFD().normalize_str(HIGHEST_MARK + character + LOWEST_MARK)[0] != HIGHEST_MARK
    )


def _decompositions(everything: str) -> Iterator[tuple[int, int, int]]:
    """A character and its two parts, of which the second may be 0."""
    for character in everything:
        parts = unicodedata.decomposition(character).split()
        if parts and parts[0][0] != "<" and normalizers.NFD().normalize_str(character) != character:
            yield ord(character), int(parts[0], 16), int(parts[1], 16) if parts[1:] else 0


def _array(declaration: str, values: Iterable[int]) -> str:
    return f"static const {declaration}[] = {{\n{textwrap.fill(' '.join(f'{v:#x},' for v in values), 120)}\n}};\n"


def _packed(triples: Iterable[tuple[int, int, int]]) -> list[int]:
    return sorted(first << 42 | second << 21 | third for first, second, third in triples)


def render() -> str:
    everything = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    parts = list(_decompositions(everything))
    pairs = ((a, b, whole) for whole, a, b in parts if normalizers.NFC().normalize_str(chr(whole)) == chr(whole))
    return (
        "/* Written by tools/engine/unicode_tables.py. */\n"
        + _array("uint32_t CLASSES", _runs(_classes(everything)))
        + _array("uint32_t COMBINING", _runs({character: _combining_class(character) for character in everything}))
        + _array("uint64_t DECOMPOSITIONS", _packed(parts))
        + _array("uint64_t COMPOSITIONS", _packed(pairs))
    )


if __name__ == "__main__":
    TABLE.write_text(render())
