import os
from pathlib import Path

import pytest

from tests.forked import run_python
from tests.loopback import KEY

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(server, web):
    def run(name, *arguments):
        variables = {"ESPY_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
        variables |= {
            "SERPAPI_BASE_URL": web.url,
            "SERPAPI_API_KEY": "test-key",
            "WIKIPEDIA_BASE_URL": web.url,
        }
        done = run_python(EXAMPLES / name, *arguments, env=os.environ | variables)
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout

    return run


def test_search_then_calculator(run, server, web):
    web.on("/search.json", {"answer_box": {"result": "330 m"}})
    server.reply("Thought: I need the height.\nAction: Search\nAction Input: Eiffel Tower height")
    server.reply("Action: Calculator\nAction Input: 330^0.23")
    server.reply("Final Answer: About 3.8.")
    output = run("search_and_calculate.py")
    assert web.last.query["q"] == ["Eiffel Tower height"]
    assert all(each in output for each in ("Answer: 330 m", str(330**0.23), "About 3.8."))


def test_files_and_wikipedia(run, server, web, tmp_path):
    (tmp_path / "notes.md").write_text("Notes on basalt.")
    web.on("/w/api.php", {"query": {"pages": [{"title": "Basalt", "extract": "A volcanic rock."}]}})
    server.reply(tool_calls=[("read_file", {"path": "notes.md"}), ("wikipedia", {"query": "basalt"})])
    server.reply("It is about a rock.")
    assert run("files_and_wikipedia.py", tmp_path).endswith("It is about a rock.\n")
    results = [message["content"] for message in server.requests[-1].body["messages"][-2:]]
    assert results == ["Notes on basalt.", "# Basalt\nA volcanic rock."]


def test_a_joke_through_the_openai_spec(run, server, shared):
    body = {"model": "comedian", "messages": [{"role": "user", "content": "A joke, please."}]}
    server.reply(tool_calls=[("json_explorer", {"query": "create a chat completion"})])
    server.reply(tool_calls=[("requests_post", {"url": "/chat/completions", "data": body})])
    server.reply("Two threads walk into a lock.")
    server.reply("That was the joke.")
    output = run("openapi_joke.py", shared / "data/openapi/openai.yaml")
    assert (server.requests[2].body, server.requests[2].headers["authorization"]) == (body, f"Bearer {KEY}")
    assert "Two threads walk into a lock." in server.requests[3].body["messages"][-1]["content"]
    steps = ["> json_explorer", "## POST /chat/completions", "> requests_post", "That was the joke."]
    assert sorted(steps, key=output.index) == steps
    assert KEY not in output
