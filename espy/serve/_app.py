"""Puts the routes together, behind their guard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from espy import Agent
from espy.serve._chat import ChatCompletions, ModelList
from espy.serve._guard import Guard, Rules
from espy.serve._mcp import MCPRoute
from espy.serve._refusals import refusal_for
from espy.serve._service import Service


def create_app(
    agents: Agent | Mapping[str, Agent],
    *,
    triggers: Iterable[str | int] = (),
    api_key: str | None = None,
    hosts: Iterable[str] | None = None,
    origins: Iterable[str] = (),
    prepare: Callable[[Request, Agent], object] | None = None,
) -> Starlette:
    """An ASGI app with `/v1/chat/completions`, `/v1/models`, `/mcp` and `/health`.

    Each request runs on a fresh fork. The app keeps no state and needs no lifespan, so it can be mounted.

    Args:
        agents: One agent, served under its `name` (or as `"espy"`), or a mapping of names to agents.
        triggers: The triggers that a client may switch on, as in the model name `NAME+rag+vote`.
        api_key: The bearer token that clients must send.
        hosts: The names by which clients may reach it; by default the loopback ones. `"*"` allows any.
        origins: The web pages that may use it, such as `"https://chat.example.com"`; by default none.
        prepare: Called as `prepare(request, fork)` before each run, and awaited if it is async. It may set
            the fork's `data` and `budget`. To refuse, it raises Starlette's `HTTPException`.
    """
    service = Service(agents, triggers, prepare)
    rules = Rules(api_key, hosts, origins)
    models = ModelList(service)
    routes = [
        Route("/v1/chat/completions", ChatCompletions(service), methods=["POST"]),
        Route("/v1/models", models.all),
        Route("/v1/models/{model:path}", models.one),
        Route("/mcp", MCPRoute(service)),
        Route("/health", _health),
    ]
    middleware = [Middleware(Guard, rules)]
    if rules.origins:  # This comes before the guard, because a browser sends its preflight with no key.
        cors = Middleware(
            CORSMiddleware,
            allow_origins=rules.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-should-retry", "retry-after", "mcp-session-id"],
        )
        middleware.insert(0, cors)
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})


async def _health(request: Request) -> Response:
    return Response(b'{"status":"ok"}', media_type="application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    refusal.message += (
        ". The routes are POST /v1/chat/completions, GET /v1/models, POST /mcp and GET /health."
    )
    return refusal.for_openai()
