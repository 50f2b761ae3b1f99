"""The routes, the key that guards them, and the web pages that may call them."""

import hmac
import time
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .._generate.loaded_model import LoadedModel
from .bodies import ChatBody, CompletionBody
from .errors import ApiError
from .exchange import Desk, Exchange, error_response
from .log import Log, logged
from .planning import Planner
from .replies import ChatReply, CompletionReply, Reply
from .settings import Settings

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
    response = error_response(ApiError(f"{cause}. POST to /v1/chat/completions or /v1/completions.", error.status_code))
    response.headers.update(error.headers or {})
    return response


async def _fault(request: Request, error: Exception) -> Response:
    return error_response(ApiError("the server failed. See its log.", 500))


def application(model: LoadedModel, context_length: int, desk: Desk, settings: Settings, log: Log) -> ASGIApp:
    planner = Planner(model, context_length, settings.prefills, settings.sampling)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "ggsmith"}
    card["context_length"] = context_length

    def plan_chat(body: ChatBody) -> Reply:
        return ChatReply(body, planner.chat(body), model, settings.name)

    def plan_completion(body: CompletionBody) -> Reply:
        return CompletionReply(body, planner.completion(body), model, settings.name)

    async def chat(request: Request) -> ASGIApp:
        return Exchange(desk, ChatBody, plan_chat)

    async def completion(request: Request) -> ASGIApp:
        return Exchange(desk, CompletionBody, plan_completion)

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

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completion, methods=["POST"]),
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
