"""Each limit at its real size, in a process that may have 1 GiB of memory and a minute of CPU."""

import sys

import pytest

from tests.forked import run_python
from tests.loopback import KEY, STALL, Raw
from tests.providers.rendering import delta, sse

MIB = b"x" * 2**20
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from espy import *
from espy.toolkits import OpenAPIToolkit, calculator
agent = Agent(None, CompletionModel("openai-chat:test", base_url=sys.argv[2], api_key=sys.argv[3]))
try:
    eval(sys.argv[1])
except (EspyError, ValueError) as error:
    print(error)
"""
STREAM = "agent.ask_sync('go', listeners=[(Token, id)])"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


@pytest.fixture
def refusal_of(server, tmp_path):
    def run(code):
        done = run_python("-c", CAPPED, code, server.url, KEY, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_reply_of_four_gigabytes(server, refusal_of):
    server.raw(b'{"choices": "', *[MIB] * 4096, STALL)
    assert "over the limit of 128 MiB" in refusal_of("agent.ask_sync('go')")


def test_a_stream_of_four_gigabytes(server, refusal_of):
    server.events(*[sse(delta({"content": MIB.decode()}))] * 4096, STALL)
    assert "over the limit of 128 MiB" in refusal_of(STREAM)


def test_an_event_of_four_gigabytes(server, refusal_of):
    server.events(b"data: ", *[MIB] * 4096, STALL)
    assert "over the limit of 16 MiB" in refusal_of(STREAM)


def test_a_reply_nested_ten_million_deep(server, refusal_of):
    server.respond = lambda _: Raw([b"[" * 10**7])
    assert "recursion limit" in refusal_of("agent.ask_sync('go')")


@pytest.mark.parametrize(("code", "limit"), [("Image('big')", "32 MiB"), ("OpenAPIToolkit('big')", "64 MiB")])
def test_a_file_of_four_gigabytes(tmp_path, refusal_of, code, limit):
    with open(tmp_path / "big", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        file.truncate(2**32)
    assert limit in refusal_of(code)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9 * bool(n)}x]\n" for n in range(30)), "50 times"),
        (f"a: {'[' * 10**6}", "nest"),  # Newer PyYAML says "nesting depth" before espy says "nested".
    ],
    ids=["aliases", "nesting"],
)
def test_a_spec_that_explodes(tmp_path, refusal_of, text, limit):
    (tmp_path / "spec.yaml").write_text(f"openapi: 3.1.0\n{text}")
    assert limit in refusal_of("OpenAPIToolkit('spec.yaml')")


def test_a_tower_of_powers(refusal_of):
    assert "too large" in refusal_of("calculator('9^9^9^9')")
