"""The support chat example, as real processes: two workers, a restart and a mock model."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.loopback import KEY, Reply

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_chat.py"


def answer(request):
    last = request.messages[-1]
    if last["content"] == "Refund order 7.":
        return Reply(tool_calls=[("refund", {"order": 7}, "call_1")])
    return f"About {last['content']}"


@contextmanager
def running(server, folder, **variables):
    """Start the app, give a client for each link that it prints, and then kill it and its workers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables |= {"ESPY_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    variables |= {"SUPPORT_PORT": str(port), "SUPPORT_DATABASE": "support.db"}
    options = {"cwd": folder, "env": os.environ | variables, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, EXAMPLE], stdout=subprocess.PIPE, **options) as process:
        clients = []
        try:
            for _ in range(3):
                url, token = process.stdout.readline().split()[1].split("#")
                headers = {"authorization": f"Bearer {token}"}
                clients.append(httpx.Client(base_url=url, headers=headers, timeout=200, trust_env=False))
            while not is_up(clients[0]):
                assert process.poll() is None
                time.sleep(0.05)
            yield clients
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            for client in clients:
                client.close()


def is_up(client):
    try:
        return "<title>Support" in client.get("/").text
    except httpx.TransportError:
        return False


def say(client, text):
    lines = client.post("/messages", content=json.dumps({"text": text})).text.splitlines()
    return "".join(line.get("text") or line["notice"] for line in map(json.loads, lines))


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_refund_waits_across_a_restart_and_runs_once(server, tmp_path):
    pytest.importorskip("uvicorn", reason="needs the `serve` extra")
    server.respond = answer
    with running(server, tmp_path) as (ann, bob, staff):
        assert "member of staff" in say(ann, "Refund order 7.")
        assert say(ann, "opening hours") == "About opening hours"
        assert "helping Ann" in server.requests[-1].messages[0]["content"]
        assert bob.get("/messages").json() == []
        assert ann.get("/pending").status_code == 401
        assert ann.get("/messages", headers={"authorization": "Bearer bob.0"}).status_code == 401
        assert ann.post("/messages", content="[").status_code == 400
        assert ann.post("/messages", json={"text": "a" * 30_000}).status_code == 413
    assert not (tmp_path / "refunds.txt").exists()

    with running(server, tmp_path, SUPPORT_MONTHLY_TOKENS="1000") as (ann, bob, staff):
        [call] = staff.get("/pending").json()
        decision = {"user": call["user"], "id": call["id"], "approve": True}
        with ThreadPoolExecutor() as pool:
            responses = list(pool.map(lambda _: staff.post("/pending", json=decision), range(4)))
        assert sorted(response.status_code for response in responses) == [200, 409, 409, 409]
        assert ann.get("/messages").json()[-1]["text"] == "About Order 7 is refunded."
        assert "used up" in say(bob, "word " * 2000)
    assert (tmp_path / "refunds.txt").read_text() == "Ann 7\n"
