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

from espy import Agent, ToolCall
from espy.conversations import Conversations
from espy.serve._agui import RunRoute
from espy.serve._chat import ChatCompletions, ModelList
from espy.serve._guard import Guard, Rules
from espy.serve._mcp import MCPRoute
from espy.serve._page import chat_page
from espy.serve._refusals import refusal_for
from espy.serve._service import Service
from espy.serve._threads import Threads, refusing


def create_app(
    agents: Agent | Mapping[str, Agent],
    *,
    triggers: Iterable[str | int] = (),
    api_key: str | None = None,
    hosts: Iterable[str] | None = None,
    origins: Iterable[str] = (),
    prepare: Callable[[Request, Agent], object] | None = None,
    conversations: Conversations | None = None,
    user: Callable[[Request], object] | None = None,
    may_approve: Callable[[Request, ToolCall], object] | None = None,
) -> Starlette:
    """An ASGI app with `/v1/chat/completions`, `/v1/models`, `/mcp` and `/health`.

    Each request runs on a fresh fork. The app needs no lifespan, so it can be mounted.
    `prepare`, `user` and `may_approve` may be sync or async.

    Args:
        agents: One agent, served under its `name` (or as `"espy"`), or a mapping of names to agents.
        triggers: The triggers that a client may switch on, as in the model name `NAME+rag+vote`.
        api_key: The bearer token that clients must send.
        hosts: The names by which clients may reach it; by default the loopback ones. `"*"` allows any.
        origins: The web pages that may use it, such as `"https://chat.example.com"`; by default none.
        prepare: Called as `prepare(request, fork)` before each run. It may set the fork's `data` and
            `budget`. To refuse, it raises Starlette's `HTTPException`.
        conversations: A store for threads. With it, the app has `/agui/NAME`, `/threads` and a chat page.
        user: `user(request)` gives the caller's id, or `None` to refuse. A caller reaches only their own
            threads. Without it, every caller is the user `"default"`.
        may_approve: `may_approve(request, call)` says whether the caller may decide a call that is pending
            in their thread. By default nobody may.
    """
    for name, function in {"prepare": prepare, "user": user, "may_approve": may_approve}.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} is a function that takes the request, not {function!r:.80}.")
    if may_approve is not None and conversations is None:
        raise ValueError("may_approve needs conversations=, since a pending call is kept in its thread.")
    service = Service(agents, triggers, prepare, user)
    rules = Rules(api_key, hosts, origins, has_page=conversations is not None)
    models = ModelList(service)
    routes = [
        Route("/v1/chat/completions", ChatCompletions(service), methods=["POST"]),
        Route("/v1/models", models.all),
        Route("/v1/models/{model:path}", models.one),
        Route("/mcp", MCPRoute(service)),
        Route("/health", _health),
    ]
    if conversations is not None:
        routes += _routes_of(Threads(service, conversations, may_approve))
    middleware = [Middleware(Guard, rules)]
    if rules.origins:  # This comes before the guard, because a browser sends its preflight with no key.
        cors = Middleware(
            CORSMiddleware,
            allow_origins=rules.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-should-retry", "retry-after", "mcp-session-id", "etag"],
        )
        middleware.insert(0, cors)
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})


def _routes_of(threads: Threads) -> list[Route]:
    return [
        Route("/agui/{model:path}", RunRoute(threads), methods=["POST"]),
        Route("/threads", refusing(threads.list_all)),
        Route("/threads/{id}", refusing(threads.get)),
        Route("/threads/{id}", refusing(threads.delete), methods=["DELETE"]),
        Route("/threads/{id}/stop", refusing(threads.stop), methods=["POST"]),
        Route("/", chat_page),
    ]


async def _health(request: Request) -> Response:
    return Response(b'{"status":"ok"}', media_type="application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    routes = [f"{min(route.methods or ['POST'])} {route.path_format}" for route in request.app.routes]
    refusal.message += f". The routes are {', '.join(routes)}."
    return refusal.for_openai()
