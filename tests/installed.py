"""Checks an installed `espy` command from outside the checkout: `python -m tests.installed PATH [EXTRA]`.

With no EXTRA, the installation must have none. The commands that need none must then work, and the others
must name theirs. With an EXTRA, the installation has only that one, and its commands must work.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.documents.making import write_pdf, write_sheet, write_slides, write_word
from tests.loopback import KEY, Server
from tests.temporal.dev_server import dev_server

ANSWER = "It is 7."
COMMANDS = {"ask", "chat", "serve", "view", "batch", "eval", "tune", "worker"}
FILES = {
    "flow.py": "async def solve(agent, item):\n    return await agent.ask(item['question'])\n",
    # The mock always says 7, which is right for a third of these.
    "sums.csv": "question,answer\n"
    + "".join(f"What is {n + 6 + n % 3} - {n}?,{6 + n % 3}\n" for n in range(60)),
    "one.csv": "question,answer\nWhat is 3 + 4?,7\n",
    "notes/refunds.md": "Refunds take 7 days.",
    "remote.py": (
        "from espy.toolkits import MCP\n"
        f"server = MCP({sys.executable!r}, ['-m', 'espy', 'serve', '--stdio', '-m', 'far.py:model'])\n"
    ),
    "far.py": "from espy.testing import ScriptedModel\nmodel = ScriptedModel(['From afar.'])\n",
}
TUNE = "tune sums.csv --prompt question --score number:answer -o tuned --budget-requests"


class Installation:
    """The command, in a scratch folder that is also its home, with the mock as its model."""

    def __init__(self, program, folder, server):
        self.program = program
        self.folder = folder
        self.server = server
        self.keyless = {"PATH": os.defpath, "HOME": str(folder)}
        self.keyed = self.keyless | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
        for name, text in FILES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        (folder / "office").mkdir()
        write_pdf(folder / "office/refunds.pdf", ["Refunds take 7 days."])

    def run(self, line, *, stdin="", env=None, status=0):
        options = {"cwd": self.folder, "env": env or self.keyed, "text": True, "timeout": 600}
        done = subprocess.run([self.program, *line.split()], input=stdin, capture_output=True, **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done
        return done

    @contextmanager
    def running(self, line):
        """Start a command that runs until it is told to stop. It must then end cleanly."""
        options = {"cwd": self.folder, "env": self.keyed, "text": True, "stderr": subprocess.PIPE}
        with subprocess.Popen([self.program, *line.split()], **options) as process:
            try:
                yield process
            finally:
                process.terminate()
                said = process.stderr.read()
        assert process.returncode == 0 and "Traceback" not in said, said

    def answers(self, line, **options):
        done = self.run(line, **options)
        assert ANSWER in done.stdout, done
        return done

    def lacks(self, extra, line, **options):
        done = self.run(line, status=1, **options)
        assert f'pip install ".[{extra}]"' in done.stderr, done

    def read(self, name):
        return (self.folder / name).read_text()


def check_no_extra(espy):
    commands = re.findall(r"(?m)^    (\w+) ", espy.run("--help").stdout)
    assert set(commands) == COMMANDS, f"Add a check for each of {commands}."

    assert espy.run("ask Hi --trace run.jsonl").stdout == f"{ANSWER}\n"
    espy.run("view run.jsonl -o run.html")
    assert ANSWER in espy.read("run.html")
    espy.answers("ask Refunds? --docs notes")
    espy.answers("chat --store chat.db", stdin="Hi\n")
    espy.run("batch flow.py:solve one.csv -o out.jsonl")
    assert json.loads(espy.read("out.jsonl"))["result"] == ANSWER
    espy.run("eval flow.py:solve one.csv --score number:answer -o runs --fail-under 1")
    assert "solve" in espy.read("runs/report.html")
    assert "'tune' extra" in espy.run(f"{TUNE} 60").stderr  # It searches all the same, in fewer ways.
    assert "espy-recipe" in espy.read("tuned/recipe.json")

    unused = espy.server.root.removeprefix("http://")  # The missing extra is reported before any connection.
    espy.lacks("docs", "ask Refunds? --docs office")
    espy.lacks("local", "ask Hi", env=espy.keyless)
    espy.lacks("local", "batch flow.py:solve one.csv -o keyless.jsonl", env=espy.keyless)
    espy.lacks("local", "eval flow.py:solve one.csv --score number:answer -o keyless", env=espy.keyless)
    espy.lacks("local", f"{TUNE} 60".replace("-o tuned", "-o untuned"), env=espy.keyless)
    espy.lacks("mcp", "ask Hi --tool remote.py:server")
    espy.lacks("postgres", f"chat --store postgresql://{unused}/chat")
    espy.lacks("rag", "ask Refunds? --docs notes --embedder openai:test")
    espy.lacks("serve", "serve --port 0")
    espy.lacks("temporal", f"worker flow.py:solve --temporal {unused}")
    espy.lacks("temporal", f"batch flow.py:solve one.csv -o far.jsonl --temporal {unused}")
    espy.lacks("web", "ask Hi --tool webpage")


def check_docs(espy):
    write_word(espy.folder / "office/plans.docx")
    write_slides(espy.folder / "office/roadmap.pptx")
    write_sheet(espy.folder / "office/staff.xlsx", [["Name", "Team"], ["Ada", "Core"]])
    (espy.folder / "office/page.html").write_text("<h1>Plans</h1><p>Plan B is free.</p>")
    done = espy.answers("ask Refunds? --docs office")
    assert "indexed 5 files" in done.stderr and "refunds.pdf" in done.stderr, done


def check_local(espy):
    """This runs the two real models, so it keeps the variables that say where they are downloaded."""
    env = os.environ | {"ESPY_MODEL": "local"}
    assert espy.run("ask Hi", env=env).stdout.strip()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hub = os.environ.get("HF_HOME") or str(cache / "huggingface")
    env |= espy.keyed | {"ESPY_MODEL": "openai:test", "HF_HOME": hub, "XDG_CACHE_HOME": str(espy.folder)}
    assert "and with local" in espy.answers("ask Refunds? --docs notes", env=env).stderr


def check_mcp(espy):
    espy.server.reply(tool_calls=[("espy", {"prompt": "Hi"})])
    espy.answers("ask Hi --tool remote.py:server")
    assert espy.server.requests[-1].text == "From afar."


def check_postgres(espy):
    espy.answers(f"chat --store {os.environ['ESPY_TEST_POSTGRES']} --conversation installed", stdin="Hi\n")


def check_rag(espy):
    espy.answers("ask Refunds? --docs notes --embedder openai:test")
    assert espy.server.requests[0].wire == "embeddings"


def check_serve(espy):
    espy.lacks("local", "serve --port 0", env=espy.keyless)
    with espy.running("serve --port 0") as process, httpx.Client(trust_env=False, timeout=60) as client:
        serving = next(line for line in process.stderr if "serving" in line)
        url = re.search(r"http://\S+", serving)[0]
        chat = {"model": "espy", "messages": [{"role": "user", "content": "Hi"}]}
        assert ANSWER in client.post(f"{url}/v1/chat/completions", json=chat).text
        assert "Write a message" in client.get(url).text
        run = {"threadId": "t", "runId": "r", "messages": [{"id": "m", **chat["messages"][0]}]}
        assert ANSWER in client.post(f"{url}/agui/espy", json=run).text
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        accept = {"accept": "application/json, text/event-stream"}
        assert '"espy"' in client.post(f"{url}/mcp", json=listing, headers=accept).text


def check_temporal(espy):
    log = espy.folder / "temporal.log"
    with dev_server(log) as address, espy.running(f"worker flow.py:solve --temporal {address}"):
        espy.run(f"batch flow.py:solve one.csv -o out.jsonl --temporal {address}")
    assert json.loads(espy.read("out.jsonl"))["result"] == ANSWER


def check_tune(espy):
    assert "'tune' extra" not in espy.run(f"{TUNE} 600").stderr
    prompts = [request.text for request in espy.server.requests]
    assert any("new instruction" in prompt for prompt in prompts), "gepa never asked for an instruction"


def check_web(espy):
    espy.answers("ask Hi --tool webpage")
    assert espy.server.requests[-1].body["tools"]


CHECKS = {
    "": check_no_extra,
    "docs": check_docs,
    "local": check_local,
    "mcp": check_mcp,
    "postgres": check_postgres,
    "rag": check_rag,
    "serve": check_serve,
    "temporal": check_temporal,
    "tune": check_tune,
    "web": check_web,
}


def main(program, extra=""):
    with Server() as server, tempfile.TemporaryDirectory() as folder:
        server.respond = lambda _: ANSWER
        CHECKS[extra](Installation(os.path.abspath(program), Path(folder), server))
    print(f"{program} works with {f'only the {extra} extra' if extra else 'no extra'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
