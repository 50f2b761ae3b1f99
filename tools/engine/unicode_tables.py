"""Writes native/tokens/unicode_tables.inc by asking `tokenizers` about every character.

Python's own tables follow the interpreter's Unicode version, and token ids must follow that library's instead. Python
supplies only what Unicode promises never to change, for the characters that the library knows.
Run `python -m tools.engine.unicode_tables` after an upgrade that makes its test fail.
"""

import tempfile
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

TABLE = Path(__file__).parents[2] / "native/tokens/unicode_tables.inc"

# What each class of regular expressions leaves out, in the order of their bits in unicode.h.
COMPLEMENTS = (
    *(r"\P{Lu}", r"\P{Lt}", r"\P{Ll}", r"\P{Lm}", r"\P{Lo}", r"\P{M}", r"\P{N}", r"\D"),
    *(r"\P{P}", r"\P{S}", r"\S", r"\P{Han}", r"\W"),
)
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


def _in_use(everything: str) -> str:
    """Without the planes that are empty or private, which keeps the slower probes short."""
    return "".join(c for c in everything if c < "\U00034000" or "\U000e0000" <= c < "\U000e1000")


def _changes(normalizer: normalizers.Normalizer, characters: str, probe: str = "{}") -> dict[str, str]:
    """What the normalizer makes of each character's probe. The line feed, which parts them, is left out."""
    characters = characters.replace("\n", "")
    lines = normalizer.normalize_str("\n".join(map(probe.format, characters))).split("\n")
    return dict(zip(characters, lines, strict=True))


def _dropped(normalizer: normalizers.Normalizer, everything: str) -> set[str]:
    return set(everything) - set(normalizer.normalize_str(everything))


def _isolated(step: pre_tokenizers.PreTokenizer, everything: str) -> set[str]:
    return {piece for piece, _ in step.pre_tokenize_str("aa".join(everything)) if len(piece) == 1}


def _bert_classes(everything: str) -> list[set[str]]:
    def only(step: str) -> normalizers.Normalizer:
        steps = ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")
        return normalizers.BertNormalizer(**{name: name == step for name in steps})

    controls = _dropped(only("clean_text"), everything)
    controls -= {c for c in controls if c.isspace() and only("clean_text").normalize_str(c)}  # which become spaces
    used = _in_use(everything)
    han = {c for c, spaced in _changes(only("handle_chinese_chars"), used).items() if spaced != c}
    accents = _dropped(only("strip_accents"), used) - _dropped(normalizers.NFD(), used)
    return [controls, han, accents, _isolated(pre_tokenizers.Punctuation(), used)]


def _cluster_roles(characters: str) -> list[set[str]]:
    """Grapheme clusters show only in Precompiled, which replaces a short one whole if it knows its start."""
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        rules.write_text("".join(f"{key:X}\t62\n" for key in (0x61, 0xA9, 0x301, 0x958)))
        model = ModelProto.FromString(SentencePieceNormalizer(rule_tsv=str(rules)).serialized_model_proto())
    normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)

    def keeping_last_mark(probe: str, mark: str = "\u0302") -> set[str]:
        return {c for c, text in _changes(normalizer, characters, probe + mark).items() if text[-1] == mark}

    extend = {c for c, text in _changes(normalizer, characters, "a{}").items() if text == "b"} - {"\r"}
    prepend = keeping_last_mark("{}a")
    control = set(characters) - keeping_last_mark("\u4e00{}\u0301", "\u20d0")
    linker = keeping_last_mark("\u0915{}\u0958") - prepend
    return [extend, control, prepend, keeping_last_mark("{}\u200d\xa9"), keeping_last_mark("{}\u094d\u0958"), linker]


def _classes(everything: str) -> dict[str, int]:
    classes, used = dict.fromkeys(everything, 0), _in_use(everything)
    probed = [
        *(set(normalizers.Replace(Regex(f"{others}+"), "").normalize_str(used)) for others in COMPLEMENTS),
        _isolated(pre_tokenizers.Digits(individual_digits=True), used),
        _word_characters(used),
        *_bert_classes(everything),
        _dropped(normalizers.StripAccents(), used),
        *_cluster_roles(used),
    ]
    for bit, characters in enumerate(probed):
        for character in characters:
            classes[character] |= 1 << bit
    return classes


def _lowercase(everything: str) -> Iterator[tuple[int, int, int]]:
    """A character and the one or two that it becomes."""
    for character, lower in _changes(normalizers.Lowercase(), everything).items():
        if lower != character:
            yield ord(character), ord(lower[0]), ord(lower[1:] or "\0")


def _compatible_parts(everything: str) -> Iterator[tuple[int, int, int]]:
    """A character that NFKD treats otherwise than NFD, the place of one of its parts, and that part."""
    candidates = "".join(c for c in everything if unicodedata.decomposition(c))
    canonical = _changes(normalizers.NFD(), candidates)
    for character, parts in _changes(normalizers.NFKD(), candidates).items():
        if parts != canonical[character]:
            yield from ((ord(character), place, ord(part)) for place, part in enumerate(parts))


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
    classes = _classes(everything)
    indices = {bits: index for index, bits in enumerate(sorted(set(classes.values())))}
    return (
        "/* Written by tools/engine/unicode_tables.py. */\n"
        + _array("uint32_t ASCII_CLASSES", (classes[character] for character in everything[:0x80]))
        + _array("uint32_t CLASSES", indices)
        + _array("uint32_t RUNS", _runs({character: indices[bits] for character, bits in classes.items()}))
        + _array("uint32_t COMBINING", _runs({character: _combining_class(character) for character in everything}))
        + _array("uint64_t DECOMPOSITIONS", _packed(parts))
        + _array("uint64_t COMPOSITIONS", _packed(pairs))
        + _array("uint64_t COMPATIBLE", _packed(_compatible_parts(everything)))
        + _array("uint64_t LOWERCASE", _packed(_lowercase(_in_use(everything))))
    )


if __name__ == "__main__":
    TABLE.write_text(render())
