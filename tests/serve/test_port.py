"""Real clients on a real port."""

import json
import os
import threading
import time

import anyio
import openai
import pytest

from espy import Agent, CompletionModel
from espy.flows import SelfConsistency
from espy.serve import create_app
from tests.forked import run_python
from tests.helpers import echoing
from tests.loopback import STALL, Raw
from tests.serve.driving import HI, WEATHER, http


def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="k3y")


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_text_arrives_as_it_is_written_and_a_hangup_closes_the_models_connection(port, server):
    seen = threading.Event()
    server.reply(["One", seen, " two", STALL])
    with client(port.serve(create_app(Agent(None, server.model())))) as sdk:
        with sdk.chat.completions.create(model="espy", messages=HI, stream=True) as stream:
            pieces = (chunk.choices[0].delta.content for chunk in stream)
            assert [next(pieces), next(pieces)] == ["", "One"]
            seen.set()
            assert next(pieces) == " two"
        wait_until(lambda: server.open_connections == 0)


async def test_a_client_that_gives_up_on_a_vote_closes_every_samples_connection(port, server):
    server.respond = lambda request: Raw([STALL], None)
    agent = Agent(None, server.model())
    agent.around("vote", SelfConsistency(3))
    url = port.serve(create_app(agent, triggers=["vote"]))
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x") as sdk,
        anyio.create_task_group() as group,
    ):
        group.start_soon(lambda: sdk.chat.completions.create(model="espy+vote", messages=HI))
        while len(server.requests) < 3:
            await anyio.sleep(0.005)
        group.cancel_scope.cancel()
    await server.wait_for_connections(0, seconds=20)


def test_the_llm_command_runs_its_own_tool_through_a_vote(port, server, tmp_path):
    pytest.importorskip("sqlite_utils", reason="needs the llm command, from the clients group")
    for _ in range(3):
        server.reply(tool_calls=[("double", {"n": 21})])
    server.respond = lambda request: f"It is {request.text}."
    agent = Agent(None, server.model(), name="desk")
    agent.around("vote", SelfConsistency(3))
    url = port.serve(create_app(agent, triggers=["vote"], api_key="k3y"))
    entry = {"model_id": "desk", "model_name": "desk+vote", "api_base": f"{url}/v1"}
    entry |= {"api_key_name": "espy", "supports_tools": True}
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps([entry]))
    (tmp_path / "keys.json").write_text(json.dumps({"espy": "k3y"}))
    function = "def double(n: int) -> int:\n    return 2 * n"
    command = ["-m", "llm", "-m", "desk", "--no-log", "--functions", function, "Double 21."]
    variables = os.environ | {"LLM_USER_PATH": str(tmp_path)}
    done = run_python(*command, env=variables)
    assert (done.returncode, done.stdout.strip()) == (0, "It is 42."), done.stderr
    assert len(server.requests) == 6


async def test_the_app_mounts_inside_fastapi():
    fastapi = pytest.importorskip("fastapi", reason="needs FastAPI, from the clients group")

    def prepare(request, fork):
        if "x-user" not in request.headers:
            raise fastapi.HTTPException(401, "Sign in first.")

    outer = fastapi.FastAPI()
    outer.mount("/agents", create_app(echoing(), api_key="k3y", prepare=prepare))
    web = http(outer, headers={"authorization": "Bearer k3y"})
    sdk = openai.AsyncOpenAI(base_url="http://localhost/agents/v1", api_key="k3y", http_client=web)
    reply = await sdk.chat.completions.create(model="espy", messages=HI, extra_headers={"x-user": "ann"})
    assert reply.choices[0].message.content == "re Hi"
    with pytest.raises(openai.AuthenticationError, match="Sign in first"):
        await sdk.chat.completions.create(model="espy", messages=HI)
    params = {"name": "espy", "arguments": {"prompt": "Hi"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    answered = await web.post("/agents/mcp", json=call, headers={"x-user": "ann"})
    assert answered.json()["result"]["content"][0]["text"] == "re Hi"
    assert (await http(outer).post("/agents/mcp", json=call)).json()["jsonrpc"] == "2.0"
    assert (await http(outer).get("/agents/health")).status_code == 200


@pytest.mark.real_model
@pytest.mark.xdist_group("real_model")
@pytest.mark.timeout(900)
def test_the_real_local_model_streams_an_answer_and_calls_the_clients_tool(port, monkeypatch):
    pytest.importorskip("xllamacpp", reason="needs the local extra")
    monkeypatch.setenv("ESPY_LOCAL_THREADS", "1")
    agent = Agent("Answer in one word.", CompletionModel("local", temperature=0, max_tokens=60))
    with client(port.serve(create_app(agent))) as sdk:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": "espy", "stream_options": {"include_usage": True}}
        with sdk.chat.completions.stream(messages=question, **options) as stream:
            reply = stream.get_final_completion()
        assert "Paris" in reply.choices[0].message.content
        assert reply.usage.completion_tokens > 0
        question = [{"role": "user", "content": "What is the weather in Oslo?"}]
        reply = sdk.chat.completions.create(model="espy", messages=question, tools=[WEATHER])
        assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments)["city"] == "Oslo"
