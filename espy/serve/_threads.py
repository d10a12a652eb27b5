"""Who may reach which thread, and the routes that list, show, stop and delete threads."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable

import anyio
from starlette.requests import Request
from starlette.responses import Response

from espy import ActionTimeoutError, ToolCall
from espy.conversations import Conversations
from espy.conversations._store import access_of
from espy.serve._json import Json, json_response
from espy.serve._refusals import Refusal, refusal_for
from espy.serve._service import Service, has_guardrail, outcome_of
from espy.serve._thread import STATE_KEY, Thread, title_of
from espy.serve._transcript import transcript, without_stand_ins

LONGEST_ID = 200
STOP_SECONDS = 5.0  # How long a request to stop waits for the run to end.
DELETE_SECONDS = 10.0


class Threads:
    """The served conversations. The arguments after `service` are `create_app`'s."""

    def __init__(
        self,
        service: Service,
        conversations: Conversations,
        may_approve: Callable[[Request, ToolCall], object] | None,
    ) -> None:
        if not isinstance(conversations, Conversations):
            raise TypeError(f"conversations takes a Conversations, not {type(conversations).__name__}.")
        self.service = service
        self.access = access_of(conversations)
        self._conversations = conversations
        self._may_approve = may_approve

    async def stored_id(self, request: Request, thread_id: str) -> str:
        """The id of the caller's conversation. No thread's id can lead to another user's."""
        user = await self.service.user_of(request)
        is_plain = thread_id.isprintable() and "/" not in thread_id and thread_id not in ("", ".", "..")
        if not is_plain or len(thread_id.encode()) > LONGEST_ID:
            text = f"A thread's id is printable text of 1 to {LONGEST_ID} bytes, with no '/'."
            raise Refusal(400, text, param="threadId")
        return f"{user}/{thread_id}"

    async def read(self, id: str) -> Thread:
        return Thread.stored(await self.access.read(id))

    def show(self, thread: Thread) -> list[Json]:
        # Nothing says which agent answered in a conversation that only the application's own code has used.
        guarded = thread.about.get("guarded", any(map(has_guardrail, self.service.agents.values())))
        return transcript(thread.messages, guarded=guarded) + thread.dropped_answer()

    async def may_approve(self, request: Request, call: ToolCall) -> bool:
        if self._may_approve is None:
            return False
        allowed = await outcome_of(self._may_approve, request, call)
        if isinstance(allowed, Response | Exception):  # It was meant as a refusal, but it counts as true.
            raise TypeError(f"may_approve returned {allowed!r:.80}. To refuse, return False.")
        return bool(allowed)

    async def pending(self, request: Request, thread: Thread) -> list[Json]:
        """The calls that await a decision, as AG-UI's interrupts."""
        interrupts = []
        for id, call in thread.interrupts().items():
            facts = {
                "name": call.name,
                "args": call.args,
                "mayApprove": await self.may_approve(request, call),
            }
            interrupts.append(
                {
                    "id": id,
                    "reason": "tool_call",
                    "message": f"{call.name} needs approval.",
                    "toolCallId": call.id,
                    "metadata": facts,
                }
            )
        return interrupts

    # The routes

    async def list_all(self, request: Request) -> Response:
        user = await self.service.user_of(request)
        prefix = f"{user}/"
        runs = await self.access.runs.by_conversation(prefix)
        headers = await self.access.headers(prefix)
        listed = []
        for id in {**headers, **runs}:
            thread_id = id.removeprefix(prefix)
            if "/" in thread_id:  # It belongs to a user whose id starts with this one's.
                continue
            header = headers.get(id, {})
            about = header.get("state", {}).get(STATE_KEY, {})
            listed.append(
                {
                    "id": thread_id,
                    "title": about.get("title") or title_of(_messages_of(runs.get(id, []))) or thread_id,
                    "updated": header.get("updated"),
                    "running": id in runs,
                    "waiting": bool(header.get("waiting")),
                }
            )
        listed.sort(key=lambda each: (each["running"], each["updated"] or 0), reverse=True)
        return _unless_known(request, {"user": user, "threads": listed})

    async def get(self, request: Request) -> Response:
        thread_id = request.path_params["id"]
        id = await self.stored_id(request, thread_id)
        # In this order, a run that ends meanwhile is seen twice. In any other, it could be missed.
        runs = await self.access.runs.progress(id)
        running = bool(runs) or await self.access.is_held(id)
        contents = await self.access.read(id)
        if contents is None and not running:
            raise _no_thread(thread_id)
        thread = Thread.stored(contents)
        stored = without_stand_ins(self.show(thread)) if running else self.show(thread)
        shown = {message["id"]: message for message in stored}
        for message in _messages_of(runs):
            shown.setdefault(message["id"], message)
        latest = runs[-1] if runs else thread.about
        described = {
            "id": thread_id,
            "agent": latest.get("agent"),
            "triggers": latest.get("triggers", []),
            "messages": list(shown.values()),
            "pending": await self.pending(request, thread),
            "running": running,
            "unfinished": not running and thread.is_unfinished(),
        }
        return _unless_known(request, described)

    async def stop(self, request: Request) -> Response:
        id, was_running = await self._stop(request)
        with anyio.move_on_after(STOP_SECONDS):
            while was_running and await self.access.is_held(id):
                await anyio.sleep(0.05)
        return json_response({"stopped": was_running})

    async def delete(self, request: Request) -> Response:
        id, _ = await self._stop(request)
        try:
            await self._conversations.delete(id, timeout=DELETE_SECONDS)
        except ActionTimeoutError:
            raise Refusal(409, "The thread is in use, so it was not deleted. Try again.") from None
        return Response(status_code=204)

    async def _stop(self, request: Request) -> tuple[str, bool]:
        """Stop the runs of the thread that the path names. Returns its stored id, and whether it had any."""
        thread_id = request.path_params["id"]
        id = await self.stored_id(request, thread_id)
        was_running = await self.access.runs.stop(id)
        if not (was_running or await self.access.exists(id)):
            raise _no_thread(thread_id)
        return id, was_running


def refusing(route: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
    """The route, with each error turned into what a client may be told of it."""

    async def answer(request: Request) -> Response:
        try:
            return await route(request)
        except Exception as error:
            return refusal_for(error).for_openai()

    return answer


def _messages_of(runs: list[Json]) -> list[Json]:
    return [message for run in runs for message in run["messages"]]


def _no_thread(thread_id: str) -> Refusal:
    return Refusal(404, f"There is no thread {thread_id!r:.80}.", code="thread_not_found")


def _unless_known(request: Request, data: Json) -> Response:
    """The data, or a 304 if the client has it. A page asks again and again."""
    response = json_response(data)
    tag = f'"{hashlib.blake2b(response.body, digest_size=12).hexdigest()}"'
    if request.headers.get("if-none-match") == tag:
        response = Response(status_code=304)
    response.headers.update({"etag": tag, "cache-control": "no-store"})
    return response
