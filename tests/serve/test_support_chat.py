"""The support example, as its customers and staff use it: in a browser, on two workers, across a restart."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.browser import browser, in_browser, playwright  # noqa: F401  `browser` is a fixture.
from tests.loopback import KEY, Reply
from tests.serve.driving import HI
from tests.serve.test_page import said, say, until_idle
from tests.serve.threads import Run, answer, body_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_chat.py"
pytestmark = [*in_browser, pytest.mark.soak, pytest.mark.timeout(600)]
expect = playwright.expect


def reply(request):
    last = request.messages[-1]["content"]
    if last == "Refund order 7.":
        return Reply(tool_calls=[("refund", {"order": 7}, "call_1")])
    if last == "Take your time.":
        return Reply(["Just", " a", 60.0, " moment."])
    return f"About {last}"


@contextmanager
def running(server, folder, port, **variables):
    """Start the app, give the links that it prints, and then kill it and its workers."""
    variables |= {"ESPY_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    variables |= {"SUPPORT_PORT": str(port), "SUPPORT_DATABASE": "support.db"}
    options = {"cwd": folder, "env": os.environ | variables, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, EXAMPLE], stdout=subprocess.PIPE, **options) as process:
        try:
            links = [process.stdout.readline().split()[1] for _ in range(3)]
            while not is_up(links[0]):
                assert process.poll() is None
                time.sleep(0.05)
            yield links
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def is_up(link):
    with suppress(httpx.TransportError):
        return httpx.get(link, trust_env=False).is_redirect


def test_a_refund_outlasts_a_restart_needs_no_model_and_is_paid_once(browser, server, tmp_path):  # noqa: F811
    server.respond = reply
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    ann, staff, stranger = (browser.new_page() for _ in range(3))

    with running(server, tmp_path, port) as links:
        ann.goto(links[0])
        expect(ann.locator("#agent")).to_be_visible()
        say(ann, "Refund order 7.")
        until_idle(ann)
        say(ann, "hours")
        said(ann).to_have_text(["Refund order 7.", "hours", "About hours"])
        assert "helping Ann" in server.requests[-1].messages[0]["content"]
        post = ann.request.post
        [again] = Run(post(f"{url}/agui/support", data=body_of("Refund order 7.")).text()).interrupts
        assert post(f"{url}/agui/support", data=body_of(resume=answer(again, approved=True))).status == 403
        assert ann.request.get(f"{url}/staff/pending").status == 401
        stranger.goto(url)
        expect(stranger.get_by_role("alert")).to_contain_text("Use the sign-in link")
        assert (
            stranger.request.post(
                f"{url}/v1/chat/completions", data={"model": "support", "messages": HI}
            ).status
            == 401
        )
        staff.goto(links[2])
        say(ann, "Take your time.")
        expect(ann.get_by_text("Just a")).to_be_visible()

    expect(ann.get_by_role("alert")).to_contain_text("cannot be reached")
    requests = len(server.requests)
    with running(server, tmp_path, port, SUPPORT_MONTHLY_TOKENS="1") as same_links:
        assert same_links == links
        expect(ann.locator("#text")).to_have_value("Take your time.")
        expect(ann.locator(".pending")).to_be_visible()
        ann.keyboard.press("Enter")
        expect(ann.get_by_role("alert")).to_contain_text("budget")
        [first, _] = staff.request.get(f"{url}/staff/pending").json()
        for outcome, left in (("Order 7 is refunded.", 1), ("Order 7 was already refunded.", 0)):
            staff.get_by_role("button", name="Approve").first.click()
            expect(staff.get_by_role("status")).to_have_text(outcome)
            expect(staff.locator("li")).to_have_count(left)
        assert staff.request.post(f"{url}/staff/pending", data={**first, "approved": True}).status == 409
        said(ann).to_have_text(["Refund order 7.", "hours", "About hours", "Order 7 is refunded."])
    assert len(server.requests) == requests
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        assert shop.execute("SELECT * FROM refunds").fetchall() == [(7, "Ann")]
