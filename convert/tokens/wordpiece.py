"""WordPiece, which is GGUF's tokenizer model `bert`."""

from typing import Any

from ..._errors import Error
from ..checkpoint.config import Config
from .tokenizer import SPACE_MARK, Tokenizer

LONGEST_WORD = 1000
_USUAL_STEPS = ["drop_controls", "plain_spaces", "space_han", "nfd", "drop_accents", "lowercase"]


def read_wordpiece(tokenizer: Tokenizer, model: dict[str, Any], steps: list[Any]) -> None:
    if steps != [{"type": "BertPreTokenizer"}]:
        kinds = " then ".join(step["type"] for step in steps) or "none"
        raise Error(
            f"{tokenizer.path}: WordPiece with the pre-tokenizer {kinds} is not supported. "
            "Use a model with BertPreTokenizer."
        )
    fields = Config(tokenizer.path, model)
    if fields.get("unk_token") not in tokenizer.ids:
        raise fields.refusal("unk_token", "Set it to a token of the vocabulary.")
    if fields.get("continuing_subword_prefix") != "##":
        raise fields.refusal("continuing_subword_prefix", "Use a model where it is ##.")
    longest_word = fields.count("max_input_chars_per_word", LONGEST_WORD, 100)
    tokenizer.unknown = tokenizer.ids[model["unk_token"]]
    tokenizer.keys = {
        "ggml.normalizer.lowercase": "lowercase" in tokenizer.normalizers,
        "ggml.normalizer.strip_accents": bool({"drop_accents", "drop_marks"} & {*tokenizer.normalizers}),
    }
    if longest_word != 100:
        tokenizer.keys["ggsmith.longest_word"] = longest_word
    if tokenizer.normalizers != _USUAL_STEPS:
        tokenizer.warn_of_llama_cpp(
            "build 9222 lowercases every text for WordPiece, strips its accents and parts its Chinese characters, "
            f"and this tokenizer's normalizer is: {', '.join(tokenizer.normalizers) or 'none'}"
        )
    if (tokenizer.wrapping or {}).keys() != {"bos", "eos"}:
        tokenizer.warn_of_llama_cpp("puts [CLS] and [SEP] around every text for WordPiece, and this tokenizer does not")


def spelled_for_gguf(tokenizer: Tokenizer, texts: dict[int, str], as_they_are: set[int]) -> dict[int, str]:
    """A word's first piece gets a space mark, and the others lose their ##."""
    spelled = dict(texts)
    for id_ in texts.keys() - as_they_are:
        continues = texts[id_].startswith("##") and len(texts[id_]) > 2
        spelled[id_] = texts[id_][2:] if continues else SPACE_MARK + texts[id_]
    owners: dict[str, int] = {}
    for id_, text in spelled.items():
        looks_first = texts[id_].startswith(f"##{SPACE_MARK}") and text != SPACE_MARK
        if owners.setdefault(text, id_) != id_ or looks_first:
            raise Error(
                f"{tokenizer.path}: GGUF spells the token {texts[id_]!r} as {text!r}, which means another token. "
                "Use a model without it."
            )
    return spelled
