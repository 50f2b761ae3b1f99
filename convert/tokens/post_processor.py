"""The tokens that a post-processor puts around a text, and around a pair of texts."""

from typing import Any

from ..._errors import Error
from .tokenizer import FIRST_TEXT, SECOND_TEXT, Template, Tokenizer

MOST_PARTS = 8  # of the template for a pair


def _template(pieces: list[Any], tokens: dict[str, Any]) -> Template:
    template = []
    for piece in pieces:
        if text := piece.get("Sequence"):
            template.append(({"A": FIRST_TEXT, "B": SECOND_TEXT}[text["id"]], text["type_id"]))
        else:
            token = piece["SpecialToken"]
            template += [(id_, token["type_id"]) for id_ in tokens[token["id"]]["ids"]]
    return template


def _templates(steps: list[Any]) -> tuple[Template, Template] | None:
    """For one text, and for a pair."""
    match [step for step in steps if step["type"] != "ByteLevel"]:
        case []:
            return [(FIRST_TEXT, 0)], []
        case [{"type": "TemplateProcessing", "single": single, "special_tokens": tokens} as step]:
            return _template(single, tokens), _template(step.get("pair") or [], tokens)
        case [{"type": "BertProcessing" | "RobertaProcessing" as kind, "cls": [_, cls], "sep": [_, sep]}]:
            single = [(cls, 0), (FIRST_TEXT, 0), (sep, 0)]
            if kind == "BertProcessing":
                return single, [*single, (SECOND_TEXT, 1), (sep, 1)]
            return single, [*single, (sep, 0), (SECOND_TEXT, 0), (sep, 0)]
    return None


def _wrapping(single: Template) -> dict[str, int] | None:
    if any(type_ for _, type_ in single):
        return None
    roles = {(0, 1): [], (1, 2): ["bos"], (0, 2): ["eos"], (1, 3): ["bos", "eos"], (2, 3): ["bos", "second_bos"]}
    ids = [id_ for id_, _ in single]
    names = roles.get((ids.index(FIRST_TEXT), len(ids)))
    return None if names is None else dict(zip(names, (id_ for id_ in ids if id_ >= 0), strict=True))


def read_post_processor(tokenizer: Tokenizer, steps: list[Any]) -> None:
    """Only a tokenizer that wraps both ends, as an encoder's does, keeps its template for a pair."""
    templates = _templates(steps)
    tokenizer.wrapping = _wrapping(templates[0]) if templates else None
    if templates is None or tokenizer.wrapping is None:
        raise Error(
            f"{tokenizer.path}: GGUF cannot express this post_processor. "
            "Use one that adds a token on each side of a text, or up to two before it, all of type 0."
        )
    if "second_bos" in tokenizer.wrapping:
        tokenizer.warn_of_llama_cpp("adds only the first of the two tokens that the post_processor puts before a text")
    if tokenizer.wrapping.keys() == {"bos", "eos"}:
        tokenizer.pair = templates[1]
        if len(tokenizer.pair) > MOST_PARTS:
            raise Error(f"{tokenizer.path}: the post_processor's pair has over {MOST_PARTS} parts. Use one with fewer.")
