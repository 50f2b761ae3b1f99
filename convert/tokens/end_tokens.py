"""The tokens that end a text: those that the configs name, and those with which the chat template closes a reply."""

import logging

from ..._generate.turn_ends import Token, turn_ends
from ..checkpoint.config import Config
from .tokenizer import Tokenizer

END_KEYS = ("eos", "eot", "eom")  # all that llama.cpp reads
_LOG = logging.getLogger("ggsmith")


def listed_ids(config: Config, name: str, rows: int) -> list[int]:
    """Without those that no model could write: -1 for none, and a default that is left from a larger vocabulary."""
    value = config.get(name, [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(id_) is int for id_ in ids):
        raise config.refusal(name, f"Set it to token ids below {rows}.")
    return [id_ for id_ in ids if 0 <= id_ < rows]


def named_ends(tokenizer: Tokenizer, eos: int | None, config: Config, generation: Config, rows: int) -> list[int]:
    """The tokenizer's EOS, and then the tokens at which transformers' `generate` stops."""
    holder = generation if listed_ids(generation, "eos_token_id", rows) else config
    stops = listed_ids(holder, "eos_token_id", rows)
    if eos is None:
        if not stops:
            raise config.refusal("eos_token_id", f"Set it to the token that ends a text, which is below {rows}.")
        return list(dict.fromkeys(stops))
    for text, id_ in tokenizer.ids.items():
        if id_ in stops and id_ not in tokenizer.added and id_ != eos:
            _LOG.warning(
                f"{holder.path}: eos_token_id has {id_}, so the ordinary token {text!r} ends a text, as in "
                f"transformers. If it should not, set it to {eos}."
            )
    return list(dict.fromkeys([eos, *stops]))


def _closing_ids(tokenizer: Tokenizer, template: str, variables: dict[str, str], rows: int) -> list[int]:
    from ..._generate.chat import ChatTemplate

    added = [Token(id_, token.text, token.special) for id_, token in tokenizer.added.items() if id_ < rows]

    def first_token(text: str) -> Token | None:
        return max((each for each in added if text.startswith(each.text)), key=lambda t: len(t.text), default=None)

    return turn_ends(ChatTemplate(template, [], **variables), first_token)


def with_turn_ends(
    named: list[int], tokenizer: Tokenizer, template: str | None, variables: dict[str, str], rows: int
) -> list[int]:
    """New ones go where llama.cpp reads them: after the named ones, or among them if that is too late."""
    closing = _closing_ids(tokenizer, template, variables, rows) if template else []
    unnamed = [id_ for id_ in closing if id_ not in named]
    for id_ in unnamed:
        _LOG.warning(
            f"{tokenizer.path.parent}: the chat template closes a reply with {tokenizer.added[id_].text!r} ({id_}), "
            "which no config names as eos_token_id. The GGUF file lists it as an end token too."
        )
    at = len(END_KEYS) - len(unnamed)
    ends = [*named[:at], *unnamed, *named[at:]]
    if unread := ends[len(END_KEYS) :]:
        _LOG.warning(f"llama.cpp reads three end tokens, and may not stop at {unread}.")
    return ends
