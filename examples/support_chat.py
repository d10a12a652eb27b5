"""A support chat as a web app: customers who sign in, refunds that the staff approve, and monthly budgets.

    python examples/support_chat.py                      # Needs the `serve` extra.

It prints a sign-in link for each customer, and one for the staff. The chat page and its threads are espy's.
Two workers share the files in the current folder, so either takes any request, and a restart loses nothing.
To keep the threads in PostgreSQL, set SUPPORT_DATABASE to a postgresql:// URL.
"""

import hmac
import json
import os
import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import attrs
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

from espy import Agent, Message, ToolContext, ToolError, default_model, tool
from espy.conversations import Conversations
from espy.serve import create_app

HERE = Path(__file__).parent
MONTHLY_TOKENS = int(os.environ.get("SUPPORT_MONTHLY_TOKENS", "200000"))


@attrs.frozen
class Customer:
    name: str
    orders: dict[int, str]


CUSTOMERS = {"ann": Customer("Ann", {7: "a kettle", 8: "two mugs"}), "bob": Customer("Bob", {9: "a teapot"})}


# The agent


def in_shop(statement: str, *values) -> list:
    """Run one statement on the shop's own database, which all workers share."""
    with closing(sqlite3.connect("shop.db", timeout=30, isolation_level=None)) as shop:
        shop.execute("CREATE TABLE IF NOT EXISTS refunds (number INTEGER PRIMARY KEY, customer TEXT)")
        return shop.execute(statement, values).fetchall()


@tool(repeatable=True)
def list_orders(ctx: ToolContext[Customer]) -> dict[int, str]:
    """The customer's orders, by number."""
    return ctx.data.orders


def is_refundable(ctx: ToolContext[Customer], order: int) -> bool:
    return order in ctx.data.orders and not in_shop("SELECT 1 FROM refunds WHERE number = ?", order)


@tool(approval=is_refundable, shield=True)  # The staff are not asked about a refund that must fail.
def refund(ctx: ToolContext[Customer], order: int) -> str:
    """Refund one of the customer's orders."""
    if order not in ctx.data.orders:
        raise ToolError(f"You have no order {order}.")
    try:
        # Two threads may each have an approved refund of this order. The primary key lets only one through.
        in_shop("INSERT INTO refunds VALUES (?, ?)", order, ctx.data.name)
    except sqlite3.IntegrityError:
        raise ToolError(f"Order {order} was already refunded.") from None
    return f"Order {order} is refunded."  # A real shop would first call its payment provider.


def instructions(agent: Agent[Customer]) -> str:
    return f"You work in a tea shop's support, and are helping {agent.data.name}. Be brief."


support = Agent[Customer](instructions, default_model(), tools=[list_orders, refund], name="support")
conversations = Conversations(os.environ.get("SUPPORT_DATABASE", "support.db"))


def prepare(request, fork):
    user = customer_of(request)
    fork.data = CUSTOMERS[user]
    fork.budget = conversations.budget(user, per="month", tokens=MONTHLY_TOKENS)


# Signing in. A real app has its own, and needs only to end up with the user's id.


def load_secret() -> bytes:
    """What signs the links. It is kept in a file, so that they still work after a restart."""
    path = Path("support.secret")
    if not path.exists():
        path.touch(0o600)
        path.write_text(secrets.token_hex())
    return path.read_bytes()


SECRET = load_secret()


def token_of(who: str) -> str:
    return f"{who}.{hmac.new(SECRET, who.encode(), 'sha256').hexdigest()}"


def owner_of(token: str, allowed) -> str:
    who = token.partition(".")[0]
    if who not in allowed or not hmac.compare_digest(token.encode(), token_of(who).encode()):
        raise HTTPException(401, "Use the sign-in link that the server printed.")
    return who


def customer_of(request) -> str:
    return owner_of(request.cookies.get("customer", ""), CUSTOMERS)


def check_staff(request) -> None:
    owner_of(request.cookies.get("staff", ""), ["staff"])


async def sign_in(request):
    token = request.path_params["token"]
    is_staff = owner_of(token, [*CUSTOMERS, "staff"]) == "staff"
    response = RedirectResponse("/staff" if is_staff else "/#support")
    response.set_cookie("staff" if is_staff else "customer", token, max_age=30 * 86400, httponly=True)
    return response


# The staff's page


async def staff_page(request):
    check_staff(request)
    return FileResponse(HERE / "support_staff.html", headers={"x-frame-options": "deny"})


async def pending(request):
    check_staff(request)
    waiting = await conversations.pending()
    listed = [{"id": id, "call": call.to_dict()} for id, calls in waiting.items() for call in calls]
    return Response(json.dumps(listed), media_type="application/json")


async def read_decision(request) -> tuple[str, dict, bool]:
    if request.headers.get("content-type") == "application/json":  # Another site's form cannot send this.
        with suppress(ValueError):
            match await request.json():
                case {"id": str(id), "call": dict(call), "approved": bool(approved)}:
                    return id, call, approved
    raise HTTPException(400, "Send JSON with id, call and approved.")


async def tell_outcome(chat) -> str:
    """Run the decided call and say what came of it. It needs no model, so no outage or budget can stop it."""
    outcome = " ".join(result.text for result in await chat.run_tools())
    chat.messages.push(Message("assistant", outcome))
    return outcome


async def decide(request):
    check_staff(request)
    id, call, approved = await read_decision(request)
    if id in await conversations.pending():
        async with conversations.open(id, support) as chat:
            # Another member of staff may have come first, so look again now that the thread is held.
            if call in [each.to_dict() for each in chat.pending]:
                chat.data = CUSTOMERS[id.partition("/")[0]]
                if approved:
                    chat.approve(call["id"])
                else:
                    chat.deny(call["id"], "Our staff could not approve this refund.")
                return PlainTextResponse(await chat.do_action(tell_outcome, keep_pending=True))
    raise HTTPException(409, "This call has already been decided.")


app = Starlette(
    routes=[
        Route("/sign-in/{token}", sign_in),
        Route("/staff", staff_page),
        Route("/staff/pending", pending),
        Route("/staff/pending", decide, methods=["POST"]),
        Mount("/", create_app(support, conversations=conversations, user=customer_of, prepare=prepare)),
    ]
)

if __name__ == "__main__":
    port = int(os.environ.get("SUPPORT_PORT", "8000"))
    for who in [*CUSTOMERS, "staff"]:
        print(f"{who}: http://127.0.0.1:{port}/sign-in/{token_of(who)}", flush=True)
    options = {"workers": 2, "timeout_worker_healthcheck": 60, "access_log": False}  # A link is a secret.
    uvicorn.run("support_chat:app", app_dir=str(HERE), port=port, **options)
