"""/v1/embeddings as OpenAI has it, and /v1/rerank as Jina, Cohere and llama-server have it."""

import base64
import secrets
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from .._binding.handles import EMBEDS, RERANKS, PromptChoice
from .._generate.embedding import Results
from .desk import Desk
from .errors import ApiError
from .fields import Count, RequestBody, listed_texts
from .foreign_fields import ForeignFields
from .replies import Json

MOST_TEXTS = 2048

_LABELS = frozenset({"model", "user", "metadata", "request_id", "priority", "keep_alive", "cache_prompt", "options"})
_SHARED_OFF: dict[str, tuple[Any, ...]] = {"truncation_direction": ("Right", "right"), "add_special_tokens": (True,)}
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


def _as_text(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


class _TextsBody(RequestBody):
    prompt_name: str | None = None
    instruction: str | None = None

    @classmethod
    def _rewritten(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Other servers' words for the same things."""
        given = dict(given)
        if isinstance(kind := given.get("input_type"), str) and given.get("prompt_name") is None:
            given["prompt_name"] = _INPUT_TYPES.get(kind, kind)
            del given["input_type"]
        if given.get("truncate_prompt_tokens") == -1:
            given |= {"truncate": True, "truncate_prompt_tokens": None}
        return given

    @property
    def prompt(self) -> PromptChoice:
        return PromptChoice(self.prompt_name, self.instruction)


class EmbeddingBody(_TextsBody):
    foreign = ForeignFields(
        _LABELS, _SHARED_OFF | {"truncate_prompt_tokens": (), "input_type": (), "normalize": (), "embd_normalize": ()}
    )
    input: Annotated[
        list[str | Annotated[list[Count], Field(min_length=1, fail_fast=True)]],
        Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True),
        BeforeValidator(listed_texts),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool = False


class RerankBody(_TextsBody):
    foreign = ForeignFields(
        _LABELS,
        _SHARED_OFF
        | {"truncate_prompt_tokens": (), "input_type": (), "max_tokens_per_doc": (0,), "max_chunks_per_doc": (1,)}
        | {"rank_fields": ([], ["text"]), "raw_scores": (False,)},
    )
    query: str
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_as_text)]], Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True)
    ]
    top_n: Count = 0  # all of them
    return_documents: bool = False
    truncate: bool = True


def _usage(results: Results) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(results.tokens))


def _shortened(vectors: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """Those that the model normalized are normalized again."""
    starts = vectors[:, :width]
    before, after = (np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, starts))
    return np.asarray(starts / np.where(np.isclose(before, 1) & (after > 0), after, 1), np.float32)


async def vectors_for(desk: Desk, body: EmbeddingBody) -> Results:
    desk.check_purpose(EMBEDS)
    texts = [each for each in body.input if isinstance(each, str)]
    ids = [each for each in body.input if isinstance(each, list)]
    if texts and ids:
        raise ApiError("input has both texts and token ids. Give one kind.", param="input")
    if texts:
        return await desk.embedder.run_texts(texts, None, body.prompt, truncates=body.truncate, param="input")
    if body.prompt != PromptChoice():
        raise ApiError("token ids are embedded as they are, with no prompt. Give texts.", param="input")
    return await desk.embedder.run_tokens(ids, "input")


async def embeddings(desk: Desk, name: str, body: EmbeddingBody) -> Json:
    desk.check_purpose(EMBEDS)
    width = desk.model.handle.vector_width
    if body.dimensions and body.dimensions > width:
        message = f"dimensions is {body.dimensions}, but the model's vectors have {width}. Ask for at most that."
        raise ApiError(message, param="dimensions", code="invalid_value")
    results = await vectors_for(desk, body)

    def encoded(vector: NDArray[np.float32]) -> object:
        is_base64 = body.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_base64 else vector.tolist()

    def listed() -> list[Json]:
        vectors = _shortened(results.values, body.dimensions) if body.dimensions else results.values
        return [{"object": "embedding", "index": i, "embedding": encoded(each)} for i, each in enumerate(vectors)]

    return {"object": "list", "data": await desk.in_thread(listed), "model": name, "usage": _usage(results)}


async def rerank(desk: Desk, name: str, body: RerankBody) -> Json:
    """The best document comes first."""
    desk.check_purpose(RERANKS)
    results = await desk.embedder.run_texts(
        body.documents, body.query, body.prompt, truncates=body.truncate, param="documents"
    )
    ranked = [
        {"index": index, "relevance_score": float(results.values[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-results.values, kind="stable")[: body.top_n or None].tolist()
    ]
    label = f"rerank-{secrets.token_hex(12)}"
    return {"id": label, "object": "list", "results": ranked, "model": name, "usage": _usage(results)}
