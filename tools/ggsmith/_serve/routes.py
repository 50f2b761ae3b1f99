"""The routes, the key that guards them, and the web pages that may call them."""

import hmac
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .._binding.handles import GENERATES
from . import embeddings, tokens
from .bodies import ChatBody, CompletionBody
from .desk import Desk
from .errors import ApiError
from .exchange import CompletionExchange, JsonExchange, error_response
from .log import Log, logged
from .planning import Planner
from .replies import ChatReply, CompletionReply, Reply
from .settings import Settings

_RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")  # Jina's and Cohere's two, and llama-server's
_LOOPBACK_ORIGIN = r"https?://(([a-z0-9-]+\.)*localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?"


def _guarded(app: ASGIApp, key: bytes) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scope["path"] == "/health" or (scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key)):
            await app(scope, receive, send)
        else:
            message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            await error_response(ApiError(message, 401, code="invalid_api_key"))(scope, receive, send)

    return guard


async def _no_route(request: Request, error: Any) -> Response:
    cause = f"{request.method} {request.scope['path']:.200}: {error.detail}"
    remedy = "POST to /v1/chat/completions, /v1/completions, /v1/embeddings or /v1/rerank"
    response = error_response(ApiError(f"{cause}. {remedy}.", error.status_code))
    response.headers.update(error.headers or {})
    return response


async def _fault(request: Request, error: Exception) -> Response:
    return error_response(ApiError("the server failed. See its log.", 500))


def _posted(path: str, exchange: Callable[..., ASGIApp], *arguments: object) -> Route:
    """Each request gets an exchange of its own."""

    async def endpoint(request: Request) -> ASGIApp:
        return exchange(*arguments)

    return Route(path, endpoint, methods=["POST"])


def application(desk: Desk, settings: Settings, log: Log) -> ASGIApp:
    model, context_length = desk.model, desk.context_length
    planner = Planner(model, context_length, settings.prefills, settings.sampling, settings.reasoning_format)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "ggsmith"}
    card["context_length"] = context_length

    def plan_chat(body: ChatBody) -> Reply:
        desk.check_purpose(GENERATES)
        return ChatReply(body, planner.chat(body), model, settings.name)

    def plan_completion(body: CompletionBody) -> Reply:
        desk.check_purpose(GENERATES)
        return CompletionReply(body, planner.completion(body), model, settings.name)

    async def properties(request: Request) -> Response:
        return JSONResponse(tokens.properties(desk, settings))

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def one_model(request: Request) -> Response:
        if request.path_params["name"] == settings.name:
            return JSONResponse(card)
        return error_response(
            ApiError(f"the only model is {settings.name}. Ask for that.", 404, code="model_not_found")
        )

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    embed, rerank = (partial(answer, desk, settings.name) for answer in (embeddings.embeddings, embeddings.rerank))
    routes = [
        _posted("/v1/chat/completions", CompletionExchange, desk, ChatBody, plan_chat),
        _posted("/v1/completions", CompletionExchange, desk, CompletionBody, plan_completion),
        _posted("/v1/embeddings", JsonExchange, desk, embeddings.EmbeddingBody, embed),
        *(_posted(path, JsonExchange, desk, embeddings.RerankBody, rerank) for path in _RERANK_PATHS),
        _posted("/tokenize", JsonExchange, desk, tokens.TokenizeBody, partial(tokens.tokenize, desk)),
        _posted("/detokenize", JsonExchange, desk, tokens.DetokenizeBody, partial(tokens.detokenize, desk)),
        Route("/props", properties),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, Exception: _fault})
    # A browser's preflight carries no key, and a page must be able to read a 401.
    for_pages = CORSMiddleware(
        _guarded(app, settings.api_key) if settings.api_key else app,
        allow_origins=settings.origins,
        allow_origin_regex=_LOOPBACK_ORIGIN,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_credentials=True,
        expose_headers=["Retry-After"],
    )
    return logged(for_pages, [route.path for route in routes], log)
