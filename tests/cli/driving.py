"""Fixtures that run the command against the loopback server, in a scratch folder."""

import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from espy.cli import main
from tests.forked import start_python
from tests.loopback import KEY

PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)
TOOLS = '''
import time
from pathlib import Path

from espy import Agent, ToolStart, tool


def pay(to: str) -> str:
    """Pay someone."""
    print("paying")
    with open("paid.txt", "a") as file:
        print(to, file=file)
    return f"paid {to}"


def pay_slowly(to: str) -> str:
    """Pay someone, and wait for the receipt."""
    pay(to)
    print("waiting for the receipt", flush=True)
    time.sleep(60)


@tool(repeatable=True)
def look(at: str) -> str:
    """Look at something."""
    return f"saw {at}"


@tool(return_direct=True)
def shout(text: str) -> str:
    """Answer in capitals."""
    return text.upper()


def leave() -> str:
    """End the program."""
    raise SystemExit(0)


clerk = Agent(None, "openai-chat:test", tools=[pay], name="clerk")
careful = Agent(None, "openai-chat:test", tools=[pay], name="careful")
careful.on(ToolStart, ToolStart.pause)
number = 5
'''


def paid():
    return Path("paid.txt").read_text().splitlines() if Path("paid.txt").exists() else []


@pytest.fixture
def home(server, tmp_path, monkeypatch):
    """A current folder with `tools.py` in it, and an environment that names the server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("ESPY_MODEL", "openai-chat:test")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("ESPY_VERBOSE", "ESPY_TRACE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "tools.py").write_text(TOOLS)
    yield tmp_path
    sys.modules.pop("tools", None)


@pytest.fixture
def espy(home, capsys, monkeypatch):
    """Run the command in this process. `said` is its stderr's lines, but for the choice of a model."""

    def run(*argv, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        said = [line for line in err.splitlines() if not line.startswith("espy: using")]
        return SimpleNamespace(status=status, out=out, err=err, said=said)

    return run


def detached(*argv, **options):
    """Start the command in a process that has no terminal."""
    with open(os.devnull) as nothing:
        streams = {"stdin": nothing, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return start_python("-m", "espy", *argv, **streams | options)
