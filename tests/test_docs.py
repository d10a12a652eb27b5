"""Runs every example, and every snippet of the manual, against a mock model that answers anything."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forked import run_python
from tests.loopback import KEY, Reply

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need services of their own, which tests/toolkits/test_examples.py gives them.
ELSEWHERE = {"search_and_calculate.py", "files_and_wikipedia.py", "openapi_joke.py"}
ELSEWHERE.add("support_chat.py")  # A server, which tests/serve/test_support_chat.py runs.
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name not in ELSEWHERE]
SNIPPET = re.compile(r"^(<!-- not run.*-->\n)?```python\n((?s:.*?))^```", re.MULTILINE)
RUNNER = """
import ast, asyncio, inspect, json, sys
with asyncio.Runner() as runner:
    for source in json.load(sys.stdin):
        code = compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, globals())):
            runner.run(result)
"""


def made_up(schema, root):
    while "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        return made_up(schema["anyOf"][0], root)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    kind = schema.get("type", "string")
    kind = kind if isinstance(kind, str) else kind[0]
    if kind == "object":
        return {name: made_up(each, root) for name, each in schema.get("properties", {}).items()}
    if kind == "array":
        return [made_up(schema.get("items", {}), root)]
    return {"string": "7", "integer": 7, "number": 7, "boolean": True, "null": None}[kind]


def schema_in(value):
    if isinstance(value, dict):
        return value.get("schema") or next(filter(None, map(schema_in, value.values())), None)


def answer(request, numbers=itertools.count()):  # noqa: B008
    body = request.body
    if schema := schema_in({key: body.get(key) for key in ("response_format", "text", "output_config")}):
        return json.dumps(made_up(schema, schema))
    last = json.dumps(request.messages[-1])
    answered = re.search(r'"role": "tool"|tool_result|function_call_output', last)
    if body.get("tools") and not answered and "none" not in str(body.get("tool_choice")):
        tool = body["tools"][0].get("function", body["tools"][0])
        schema = tool.get("parameters") or tool["input_schema"]
        return Reply(tool_calls=[(tool["name"], made_up(schema, schema), f"call_{next(numbers)}")])
    return "Final Answer: 7" if "Action Input:" in json.dumps(body) else "The answer is 7."


@pytest.fixture
def run(server, tmp_path):
    server.respond = answer
    variables = {"ESPY_MODEL": "openai-chat:gpt-6-luna", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
    variables |= {"ANTHROPIC_BASE_URL": server.root, "ANTHROPIC_API_KEY": KEY, "OLLAMA_HOST": server.root}

    def run(*arguments, stdin):
        done = run_python(*arguments, input=stdin, cwd=tmp_path, env=os.environ | variables)
        if missing := re.search(r"MissingExtraError: (.*?) \(", done.stderr):
            pytest.skip(missing[1])
        if "Commands run only in a sandbox" in done.stderr:
            pytest.skip("needs bubblewrap")
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_example_runs(run, example):
    assert run(example, stdin="y\n").strip()


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name)
def test_the_snippets_run(run, page):
    text = page.read_text()
    found = [match for match in SNIPPET.finditer(text) if not match[1]]
    sources = ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]
    run("-c", RUNNER, page, stdin=json.dumps(sources))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_is_what_the_docstrings_say(run):
    for extra in ("mcp", "numpy", "opentelemetry", "temporalio", "trafilatura"):
        pytest.importorskip(extra, reason="needs every extra")
    assert run(ROOT / "docs/build_api.py", stdin="") == (ROOT / "docs/api.md").read_text(encoding="utf-8")


@pytest.mark.real_model
@pytest.mark.timeout(600)
@pytest.mark.xdist_group("real_model")
@pytest.mark.soak  # test_the_example_runs has the same program on the mock.
def test_the_quickstart_answers_from_a_real_model_with_no_key(no_credentials):
    pytest.importorskip("xllamacpp", reason="needs the local extra")
    command = [sys.executable, ROOT / "examples/quickstart.py"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"ESPY_LOCAL_THREADS": "1"}
    )
    assert done.returncode == 0, done.stderr
    assert "espy: using local:" in done.stderr
    assert re.search(r"(?s)streamed answer:\n\w.*Person\(name=.*listener fired\]\n\S", done.stdout), (
        done.stdout
    )
