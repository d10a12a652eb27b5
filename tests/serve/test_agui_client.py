"""The real `@ag-ui/client`, against `espy serve` as a process that is killed and started again."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.loopback import KEY
from tests.serve.threads import Run, answer

CLIENT = Path(__file__).parent / "client"
pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and (CLIENT / "node_modules").is_dir()),
    reason="needs Node.js and `npm install --no-package-lock --prefix tests/serve/client`",
)
AGENT = """
from espy import Agent, tool
from espy.toolkits import calculator

@tool(approval=True)
def refund(order: int) -> str:
    with open("refunds.txt", "a") as file:
        print(order, file=file)
    return "Refunded."

shop = Agent(None, "openai-chat:test", tools=[calculator, refund])
"""


@contextmanager
def serving(server, folder):
    command = [sys.executable, "-m", "espy", "serve", "shop.py:shop", "--port", "0", "--store", "chat.db"]
    variables = {"PATH": os.defpath, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    options = {"cwd": folder, "env": variables, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--approvals"], **options) as process:
        try:
            process.stderr.readline()
            yield re.fullmatch(r"espy: to chat, open (\S+)\n", process.stderr.readline())[1]
        finally:
            process.kill()


def test_a_streamed_turn_a_tool_call_and_an_approval_across_a_restart(server, tmp_path):
    (tmp_path / "shop.py").write_text(AGENT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["node", CLIENT / "drive.js"], text=True, **pipes) as node:

        def run(url, **fields):
            print(json.dumps({"url": f"{url}agui/shop", **fields}), file=node.stdin, flush=True)
            client = json.loads(node.stdout.readline() or pytest.fail(node.stderr.read()))
            assert client["messages"] == httpx.get(f"{url}threads/t", trust_env=False).json()["messages"]
            return Run("\n".join(f"data: {json.dumps(event)}" for event in client["events"]))

        with serving(server, tmp_path) as url:
            server.reply(tool_calls=[("Calculator", {"expression": "6 * 7"})], reasoning="A product.")
            server.reply("It is 42.")
            turn = run(url, text="What is 6 times 7?")
            assert [event["delta"] for event in turn.of("TEXT_MESSAGE_CONTENT")] == ["It", " is", " 42."]
            assert turn.of("TOOL_CALL_RESULT")[0]["content"] == "42"
            server.reply(tool_calls=[("refund", {"order": 7})])
            [interrupt] = run(url, text="Refund order 7.").interrupts
        assert not (tmp_path / "refunds.txt").exists()

        with serving(server, tmp_path) as url:
            server.reply("Done.")
            assert run(url, resume=answer(interrupt, approved=True)).text == "Done."
            server.reply("Goodbye.", reasoning="The end.")
            assert run(url, text="Thanks.", fresh=True).outcome == "success"  # It starts with no history.
        assert node.communicate() == ("", "")  # The client has warned of nothing.
    assert (tmp_path / "refunds.txt").read_text() == "7\n"
