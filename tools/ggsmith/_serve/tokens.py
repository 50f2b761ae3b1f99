"""/tokenize, /detokenize and /props, as llama-server has them."""

import os
from dataclasses import asdict
from typing import Annotated

from pydantic import BeforeValidator, Field

from .._binding import library
from .._generate.loaded_model import LoadedModel
from .._generate.prompts import MARKER
from .._generate.sampling import completed
from .desk import Desk
from .errors import ApiError
from .fields import Count, RequestBody, check_ids, listed
from .foreign_fields import ForeignFields
from .replies import Json
from .settings import OPENAI_SAMPLING, SMALL_BODY, Settings

# An answer takes up to some hundred times the memory of its text.
LONGEST_TEXT, MOST_TOKENS = 8 << 20, 1 << 20

_LABELS = frozenset({"model"})


class TokenizeBody(RequestBody):
    foreign = ForeignFields(_LABELS, {"prompt": (), "messages": ()})  # vLLM's, which would silently give no tokens
    content: Annotated[list[str | Count], Field(max_length=MOST_TOKENS, fail_fast=True), BeforeValidator(listed)] = (
        Field(default_factory=list)
    )
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(RequestBody):
    foreign = ForeignFields(_LABELS)
    tokens: list[Count] = Field(default_factory=list, max_length=MOST_TOKENS, fail_fast=True)


def _check_limit(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ApiError(f"content has {size:,} {unit}; the limit is {limit:,}. Split it.", param="content")


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeError:
        return list(data)


def _tokenized(model: LoadedModel, body: TokenizeBody) -> Json:
    """Only a text that comes first gets the special tokens."""
    ids: list[int] = []
    for at, part in enumerate(body.content):
        if isinstance(part, int):
            ids.append(part)
        else:
            ids += model.tokenize(part, add_special=body.add_special and not at, parse_special=body.parse_special)
    _check_limit(len(ids), MOST_TOKENS, "tokens")
    check_ids(ids, model.vocab_size, "content")
    if not body.with_pieces:
        return {"tokens": ids}
    entries = {id_: {"id": id_, "piece": _piece(model.handle.token_bytes(id_))} for id_ in set(ids)}
    return {"tokens": [entries[id_] for id_ in ids]}


async def tokenize(desk: Desk, body: TokenizeBody) -> Json:
    size = sum(len(part) for part in body.content if isinstance(part, str))
    _check_limit(size, LONGEST_TEXT, "characters")
    return await desk.in_thread(lambda: _tokenized(desk.model, body), is_large=size > SMALL_BODY)


async def detokenize(desk: Desk, body: DetokenizeBody) -> Json:
    """The pieces as they are: the space that SentencePiece puts before a text stays."""

    def joined() -> str:
        check_ids(body.tokens, desk.model.vocab_size, "tokens")
        pieces = {id_: desk.model.handle.token_bytes(id_) for id_ in set(body.tokens)}
        return b"".join(pieces[id_] for id_ in body.tokens).decode(errors="replace")

    return {"content": await desk.in_thread(joined)}


def properties(desk: Desk, settings: Settings) -> Json:
    handle = desk.model.handle

    def text_of(id_: int | None) -> str:
        return "" if id_ is None else handle.token_bytes(id_).decode(errors="replace")

    sampling = asdict(completed(settings.sampling, handle, OPENAI_SAMPLING))
    params = sampling | {"seed": -1 if sampling["seed"] is None else sampling["seed"], "n_predict": -1}
    return {
        "default_generation_settings": {"params": params, "n_ctx": desk.context_length},
        "total_slots": desk.slots,
        "model_alias": settings.name,
        "model_path": os.fsencode(handle.path).decode(errors="replace"),
        "modalities": {"vision": desk.takes_pictures, "audio": False, "video": False},
        "media_marker": MARKER,
        "chat_template": (handle.string("tokenizer.chat_template") or b"").decode(errors="replace"),
        "bos_token": text_of(handle.bos_token),
        "eos_token": text_of(handle.eos_token),
        "build_info": f"ggsmith {library.version()}",
        "endpoint_metrics": True,
        **dict.fromkeys(("endpoint_slots", "endpoint_props", "is_sleeping"), False),
    }
