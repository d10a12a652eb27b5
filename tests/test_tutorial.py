"""Runs the commands of docs/tutorial.md as they are written, with the mock in place of the local model."""

import csv
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import httpx
import pytest

from tests.cli.driving import detached, espy, home  # noqa: F401  They are fixtures.
from tests.forked import run_python
from tests.loopback import KEY

ROOT = Path(__file__).resolve().parents[1]
FILES = ROOT / "examples/tutorial"
PAGE = (ROOT / "docs/tutorial.md").read_text()
MOCK = ["-m", "openai-chat:test"]


def command(name):
    [line] = re.findall(rf"(?m)^espy ({name} .*)", PAGE)
    return [*shlex.split(line), *MOCK]


def column(file, name):
    return [row[name] for row in csv.DictReader((FILES / file).read_text().splitlines())]


@pytest.fixture
def shop(home, server):  # noqa: F811
    """The tutorial's folder, and a model that is right only if it is shown the examples."""
    answers = dict(zip(column("orders.csv", "question"), column("orders.csv", "answer"), strict=True))

    def respond(request):
        shown = any(message["content"] == "72 / 8" for message in request.messages)
        return f"{answers.get(request.text, 7)} * 1" if shown else "It is 0."

    server.respond = respond
    shutil.copytree(FILES, home, dirs_exist_ok=True)
    yield
    sys.modules.pop("shop", None)


def test_the_manual_shows_the_tutorials_own_files_and_commands():
    for file, code in zip(
        ("shop.py", "fix.py"), re.findall(r"(?ms)^```python\n(.*?)^```", PAGE), strict=True
    ):
        assert (FILES / file).read_text().endswith(f'"""\n\n{code}')
    assert "\n".join((FILES / "orders.csv").read_text().splitlines()[:3]) in PAGE
    lines = re.findall(r"(?m)^espy \w+ shop\.py.*", (ROOT / "docs/evals.md").read_text())
    assert lines and set(lines) <= set(PAGE.splitlines())


def test_the_flow_is_compared_and_then_run_on_a_data_set(shop, espy):  # noqa: F811
    compared = espy(*command("eval"))
    assert re.search(r"calc vs plain +better +\+100\.0", compared.out), compared
    assert os.path.exists("runs/report.html")

    assert espy(*command("batch")).status == 0
    rows = [json.loads(line) for line in Path("quotes.jsonl").read_text().splitlines()]
    assert [row["result"] for row in rows] == ["7 * 1 = 7"] * len(column("inbox.csv", "question"))


def test_the_flow_is_served_and_gives_way_when_there_is_no_arithmetic(shop, server, monkeypatch):
    pytest.importorskip("uvicorn", reason="needs the serve extra")
    monkeypatch.delenv("ESPY_API_KEY", raising=False)
    curl = shlex.split(re.search(r"(?s)\ncurl (.*?)```", PAGE)[1])
    _, url, _, header, _, body = curl
    with detached(*command("serve"), "--port", "0") as process, httpx.Client(trust_env=False) as client:
        try:
            port = re.search(r":(\d+) ", next(line for line in process.stderr if "serving" in line))[1]

            def answer():
                headers = dict([header.split(": ")])
                reply = client.post(url.replace("8000", port), headers=headers, content=body, timeout=60)
                return reply.json()["choices"][0]["message"]["content"]

            assert answer() == "7 * 1 = 7"
            page = re.search(r"http\S+", process.stderr.readline())[0]
            message = {"id": "m", "role": "user", "content": "17 chairs?"}
            client.post(f"{page}agui/shop+calc", json={"threadId": "t", "runId": "r", "messages": [message]})
            messages = client.get(f"{page}threads/t").json()["messages"]
            assert [each["content"] for each in messages] == ["17 chairs?", "7 * 1 = 7"]
            server.reply("We sell chairs.")
            assert answer() == "It is 0."
        finally:
            process.terminate()


def run_example(path, server, folder):
    variables = {"ESPY_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    done = run_python(path, input="", cwd=folder, env=os.environ | variables)
    if "Commands run only in a sandbox" in done.stderr:
        pytest.skip("needs bubblewrap")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_only_the_attempt_that_passes_reaches_the_folder(server, tmp_path):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    fixed = (FILES / "till/prices.py").read_text().replace(") - postage", ") + postage")
    server.reply("No idea.")
    server.respond = lambda request: f"```python\n{fixed}```"
    assert "+    return sum(prices) + postage" in run_example("fix.py", server, tmp_path)
    assert (tmp_path / "till/prices.py").read_text() == fixed


def test_the_readmes_command_scores_an_unchanged_function_as_wrong(server, tmp_path):
    [script] = re.findall(r"(?m)^python (examples/\S+)", (ROOT / "README.md").read_text())
    shutil.copytree((ROOT / script).parent, tmp_path, dirs_exist_ok=True)
    bugs = tmp_path / "bugs.jsonl"
    bugs.write_text("".join(bugs.read_text().splitlines(keepends=True)[:2]))
    mended = "```python\ndef mean(xs):\n    return sum(xs) / len(xs)\n```"
    server.respond = lambda request: mended if "def mean" in request.text else request.text
    table = run_example("compare.py", server, tmp_path)
    assert re.findall(r"(?m)^(\w+) +([\d.]+)% .*% +0 +(\d+) ", table) == [
        ("one_attempt", "50.0", "2"),
        ("best_of_four", "50.0", "5"),
    ]
