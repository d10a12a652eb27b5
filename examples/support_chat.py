"""A support chat as a small web app: users, streamed replies, refunds that wait for approval, and budgets.

    python examples/support_chat.py                      # Needs the `serve` extra.

It prints a sign-in link for each user, and one for the staff. Two workers share one SQLite file, so either
may take any request, and a refund still waits after a restart. For many machines, set SUPPORT_DATABASE to a
postgresql:// URL.
"""

import hashlib
import hmac
import json
import logging
import os
import secrets
from pathlib import Path

import attrs
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, StreamingResponse
from starlette.routing import Route

from espy import Agent, BudgetError, EspyError, Paused, ToolContext, ToolError, default_model, tool
from espy.conversations import Conversations

HERE = Path(__file__).parent
MONTHLY_TOKENS = int(os.environ.get("SUPPORT_MONTHLY_TOKENS", "200000"))
LONGEST_BODY = 20_000
log = logging.getLogger("support")


@attrs.frozen
class User:
    name: str
    orders: dict[int, str]


USERS = {"ann": User("Ann", {7: "a kettle", 8: "two mugs"}), "bob": User("Bob", {9: "a teapot"})}


# The agent


@tool(repeatable=True)
def list_orders(ctx: ToolContext[User]) -> dict[int, str]:
    """The customer's orders, by number."""
    return ctx.data.orders


@tool(approval=True, shield=True)
def refund(ctx: ToolContext[User], order: int) -> str:
    """Refund one of the customer's orders."""
    if order not in ctx.data.orders:
        raise ToolError(f"This customer has no order {order}.")
    with open("refunds.txt", "a") as payments:  # A real shop would call its payment provider here.
        print(ctx.data.name, order, file=payments)
    return f"Order {order} is refunded."


def instructions(agent: Agent[User]) -> str:
    return f"You work in a tea shop's support, and are helping {agent.data.name}. Be brief."


conversations = Conversations(os.environ.get("SUPPORT_DATABASE", "support.db"))
model = default_model()


def open_chat(user_id: str):
    budget = conversations.budget(user_id, per="month", tokens=MONTHLY_TOKENS)
    agent = Agent[User](instructions, model, tools=[list_orders, refund], data=USERS[user_id], budget=budget)
    return conversations.open(user_id, agent)


# Signing in. A real app has its own, and needs only to end up with the user's id.


def token_of(who: str) -> str:
    signature = hmac.new(os.environ["SUPPORT_SECRET"].encode(), who.encode(), hashlib.sha256)
    return f"{who}.{signature.hexdigest()}"


def signed_in(request, allowed) -> str:
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    who = token.partition(".")[0]
    if who not in allowed or not hmac.compare_digest(token.encode(), token_of(who).encode()):
        raise HTTPException(401, "Use the sign-in link that the server printed.")
    return who


async def read_fields(request, **kinds):
    """The JSON body, which must have these fields with these types."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LONGEST_BODY:
            raise HTTPException(413, f"The body is longer than {LONGEST_BODY} bytes.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not (
        isinstance(fields, dict) and all(isinstance(fields.get(name), kind) for name, kind in kinds.items())
    ):
        raise HTTPException(400, f"Send a JSON object with {', '.join(kinds)}.")
    return fields


# The routes


class Reply(StreamingResponse):
    """One turn, as JSON lines. The conversation is opened and closed in the task that sends them."""

    def __init__(self, user_id: str, text: str):
        super().__init__((), media_type="application/x-ndjson")
        self.user_id = user_id
        self.text = text

    async def stream_response(self, send):
        async def say(**line):
            await send(
                {"type": "http.response.body", "body": f"{json.dumps(line)}\n".encode(), "more_body": True}
            )

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with (
                open_chat(self.user_id) as chat,
                await chat.ask_stream(self.text, keep_pending=True, timeout=50) as pieces,
            ):
                async for piece in pieces:
                    await say(text=piece)
        except Paused:
            await say(notice="A member of staff will look at your refund.")
        except BudgetError:
            await say(notice="You have used up this month's chat.")
        except EspyError:
            log.exception("A turn failed.")
            await say(notice="Something went wrong. Please try again.")
        await send({"type": "http.response.body"})


async def send_message(request):
    user_id = signed_in(request, USERS)
    fields = await read_fields(request, text=str)
    return Reply(user_id, fields["text"])


class AsciiResponse(JSONResponse):
    """JSON that can hold any text that a user has sent, even half of a surrogate pair."""

    def render(self, content):
        return json.dumps(content).encode()


async def history(request):
    async with open_chat(signed_in(request, USERS)) as chat:
        said = [message for message in chat.messages if message.role != "tool" and message.text]
        return AsciiResponse([{"role": message.role, "text": message.text} for message in said])


async def pending(request):
    signed_in(request, ["staff"])
    waiting = await conversations.pending()
    return AsciiResponse([{"user": user, **call.to_dict()} for user in waiting for call in waiting[user]])


async def decide(request):
    signed_in(request, ["staff"])
    fields = await read_fields(request, user=str, id=str, approve=bool)
    if fields["user"] not in USERS:
        raise HTTPException(404, "There is no such user.")
    async with open_chat(fields["user"]) as chat:
        if all(call.id != fields["id"] for call in chat.pending):
            raise HTTPException(409, "This call has already been decided.")
        if fields["approve"]:
            chat.approve(fields["id"])
        else:
            chat.deny(fields["id"], "The staff turned it down.")
        try:
            reply = await chat.resume(keep_pending=True, timeout=50)
        except (Paused, BudgetError):  # The decided call has been dealt with before either can happen.
            reply = None
    return AsciiResponse({"reply": reply})


app = Starlette(
    routes=[
        Route("/", lambda request: FileResponse(HERE / "support_chat.html")),
        Route("/messages", history, methods=["GET"]),
        Route("/messages", send_message, methods=["POST"]),
        Route("/pending", pending, methods=["GET"]),
        Route("/pending", decide, methods=["POST"]),
    ]
)

if __name__ == "__main__":
    os.environ.setdefault("SUPPORT_SECRET", secrets.token_hex())  # The workers inherit it.
    port = int(os.environ.get("SUPPORT_PORT", "8000"))
    for who in [*USERS, "staff"]:
        print(f"{who}: http://127.0.0.1:{port}/#{token_of(who)}", flush=True)
    uvicorn.run("support_chat:app", app_dir=str(HERE), port=port, workers=2, timeout_worker_healthcheck=60)
