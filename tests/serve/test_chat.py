"""OpenAI's wire, through OpenAI's own SDK."""

import base64
import json
from functools import partial

import anyio
import openai
import pydantic
import pytest
from starlette.exceptions import HTTPException

from espy import (
    ActionEnd,
    Agent,
    AuthError,
    Budget,
    ContextOverflowError,
    File,
    Image,
    Message,
    ModelEnd,
    ProviderError,
    RateLimitError,
    RefusalError,
    ToolCall,
    ToolContext,
    ToolStart,
    Usage,
    run_together,
    tool,
)
from espy.flows import SelfConsistency
from espy.rag import Retrieve
from espy.serve import create_app
from espy.testing import ScriptedModel
from tests.cli.driving import PNG
from tests.flows.helpers import Gate
from tests.helpers import echoing, scripted
from tests.loopback import KEY, RESET, WIRES
from tests.providers.rules import violations
from tests.serve.driving import HI, WEATHER, Stuck, events, http, post, raw_call, sdk, text_of

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
JSON = {"type": "json_object"}


class City(pydantic.BaseModel):
    name: str
    people: int


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def adding(call_id="own"):
    return ToolCall(call_id, "add", {"a": 1, "b": 2})


async def complete(app, stream, **fields):
    """The completion as the SDK builds it, from a whole response or from a stream."""
    completions = sdk(app).chat.completions
    fields = {"model": "espy", "messages": HI, **fields}
    if not stream:
        return await completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    async for chunk in await completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@whole_and_streamed
async def test_a_request_runs_on_a_fresh_fork_with_the_clients_history(stream):
    agent = Agent("Be terse.", ScriptedModel(["Paris is big.", "Hello."]), messages=[Message("user", "Ours")])
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Capital?", "name": "ann"},
        {"role": "assistant", "content": "Paris."},
        {"role": "user", "content": "Size?"},
    ]
    app = create_app(agent)
    reply = await complete(app, stream, messages=messages)
    await complete(app, stream)
    first, second = agent.model.requests
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Paris is big.", "stop")
    assert first.system == "Be terse.\n\nBe kind.\n\nBe brief."
    assert [message.text for message in first.messages] == ["Ours", "Capital?", "Paris.", "Size?"]
    assert first.messages[1].name == "ann"
    assert (second.system, len(second.messages), len(agent.messages)) == ("Be terse.", 2, 1)


@whole_and_streamed
async def test_the_models_name_switches_on_a_vote_and_retrieval_and_usage_sums_the_forks(stream):
    async def search(query, k):
        return [f"A passage about {query}."]

    usage = Usage(input_tokens=10, output_tokens=2, cached_tokens=4)
    replies = [Message("assistant", text, usage=usage) for text in ("plain", "no", "yes", "yes")]
    agent = scripted(*replies, listeners=[Retrieve(search, trigger="rag")], name="desk")
    agent.around("vote", SelfConsistency(3))
    app = create_app(agent, triggers=["rag", "vote"])
    await complete(app, stream, model="desk")
    reply = await complete(app, stream, model="desk+rag+vote")
    assert (reply.model, reply.choices[0].message.content) == ("desk+rag+vote", "yes")
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (36, 12)
    retrieved = ["A passage about Hi." in each.messages[0].text for each in agent.model.requests]
    assert retrieved == [False, True, True, True]


async def test_models_lists_each_agent_with_the_listed_triggers_that_it_has():
    first = echoing(listeners=[(7, print), ("secret", print)])
    models = sdk(create_app({"a": first, "team/b": echoing()}, triggers=[7])).models
    assert [model.id async for model in models.list()] == ["a", "a+7", "team/b"]
    assert (await models.retrieve("team/b")).id == "team/b"
    for name in ("team/b+7", "a+secret", "a+", "openai:gpt-6-luna"):
        with pytest.raises(openai.NotFoundError):
            await models.retrieve(name)


async def test_params_reach_the_model_but_cannot_raise_its_limit_or_name_another(server):
    server.respond = lambda request: "Hello"
    app = create_app(Agent(None, server.model(max_tokens=100, temperature=1)))
    await post(app, temperature=0, stop="\n", seed=3, max_tokens=7, user="x", extra_body={"model": "big"})
    await post(app, max_completion_tokens=10**6, seed=3, base_url=server.url, api_key="other")
    low, high = (request.body for request in server.requests)
    assert (low["model"], low["temperature"], low["seed"], low["max_tokens"]) == ("test", 0, 3, 7)
    assert (high["temperature"], high["seed"], high["max_tokens"]) == (1, 3, 100)
    assert server.requests[1].headers["authorization"] == f"Bearer {KEY}"


@whole_and_streamed
async def test_a_cut_off_answer_says_so(stream):
    app = create_app(scripted(Message("assistant", "It beg", finish_reason="length")))
    assert (await complete(app, stream)).choices[0].finish_reason == "length"


async def test_images_and_files_reach_the_model():
    def url(data):
        return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"

    agent = echoing()
    parts = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": url(PNG), "detail": "low"}},
        {"type": "file", "file": {"file_data": url(b"%PDF-1.7"), "filename": "a.pdf"}},
    ]
    await complete(create_app(agent), False, messages=[{"role": "user", "content": parts}])
    assert agent.model.requests[0].messages[0].content == (
        "Look",
        Image(PNG),
        File(b"%PDF-1.7", name="a.pdf"),
    )


@whole_and_streamed
async def test_any_text_comes_back_whole(stream):
    text = 'a "quote", \x00, \ud800, \u2028, é,\n\ndata: [DONE]\n\n and "TEXT"'
    app = create_app({'"TEXT"': echoing()})
    response = await post(app, model='"TEXT"', messages=[{"role": "user", "content": text}], stream=stream)
    assert text_of(response) == f"re {text}"


# Formats


@pytest.mark.parametrize("wire", WIRES)
async def test_the_sdk_parses_a_typed_answer_on_every_wire(server, wire):
    server.reply('{"name": "Oslo", "people": 7}')
    client = sdk(create_app(Agent(None, server.model(wire))))
    reply = await client.chat.completions.parse(model="espy", messages=HI, response_format=City)
    assert reply.choices[0].message.parsed == City(name="Oslo", people=7)
    assert "people" in json.dumps(server.requests[0].body)


@whole_and_streamed
async def test_a_formatted_answer_is_bare_json_even_after_tools_and_a_bad_try(stream):
    fenced = 'Here: ```json\n{"city": "Oslo", "days": null}\n```'
    agent = scripted(
        Message("assistant", "Wait.", tool_calls=[adding()]), "It is 3.", "{}", fenced, tools=[add]
    )
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": WEATHER["function"]["parameters"]},
    }
    assert text_of(await post(create_app(agent), response_format=wanted, stream=stream)) == '{"city": "Oslo"}'
    assert "it lacks city" in agent.model.requests[-1].messages[-1].text


@pytest.mark.parametrize("wire", WIRES)
async def test_json_mode_takes_any_object_and_fails_on_anything_else(server, wire):
    app = create_app(Agent(None, server.model(wire)))
    server.reply('{"any": [1]}')
    assert text_of(await post(app, response_format=JSON)) == '{"any": [1]}'
    server.respond = lambda request: "[1]"
    assert (await post(app, response_format=JSON)).json()["error"]["code"] == "invalid_output"


async def test_a_format_beside_tools_costs_no_extra_call_where_the_provider_takes_both(server):
    server.reply(tool_calls=[adding()])
    server.reply('{"name": "Oslo", "people": 3}')
    client = sdk(create_app(Agent(None, server.model("openai"), tools=[add])))
    reply = await client.chat.completions.parse(model="espy", messages=HI, response_format=City)
    assert (reply.choices[0].message.parsed.people, len(server.requests)) == (3, 2)


# Tools


@whole_and_streamed
async def test_the_agent_runs_its_own_tools_and_hands_back_the_clients(server, stream):
    server.reply(tool_calls=[adding()])
    server.reply(tool_calls=[("weather", {"city": "Oslo", "days": None}), ("weather", {"city": "Rome"})])
    server.reply("Rain in both.")
    app = create_app(Agent(None, server.model(), tools=[add]))
    choice = (await complete(app, stream, tools=[WEATHER])).choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert server.requests[1].text == "3"

    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
    history = [*HI, choice.message.model_dump(), *results]
    reply = await complete(app, stream, tools=[WEATHER], messages=history)
    assert reply.choices[0].message.content == "Rain in both."
    assert [each["role"] for each in server.requests[2].messages] == ["user", "assistant", "tool", "tool"]


async def test_a_reply_that_mixes_both_kinds_of_call_runs_none_of_the_agents():
    ran = []
    theirs = [ToolCall(city, "weather", {"city": city}) for city in ("Oslo", "Rome")]
    agent = scripted([adding(), *theirs], tools=[add], listeners=[(ToolStart, ran.append)])
    reply = await complete(create_app(agent), False, tools=[WEATHER], parallel_tool_calls=False)
    assert ([call.id for call in reply.choices[0].message.tool_calls], ran) == (["Oslo"], [])


@pytest.mark.parametrize(
    ("choice", "offered", "sent"),
    [
        ("auto", ["add", "weather"], None),
        ("none", ["add"], None),
        ("required", ["weather"], "required"),
        ({"type": "function", "function": {"name": "weather"}}, ["weather"], "weather"),
    ],
)
async def test_tool_choice_speaks_only_of_the_clients_tools(choice, offered, sent):
    agent = echoing(tools=[add])
    await post(create_app(agent), tools=[WEATHER], tool_choice=choice)
    [request] = agent.model.requests
    assert ([each.name for each in request.tools], request.tool_choice) == (offered, sent)


async def test_a_vote_picks_the_commonest_call():
    cities = ["Rome", "Oslo", "Oslo"]
    agent = scripted(*(ToolCall(str(index), "weather", {"city": city}) for index, city in enumerate(cities)))
    agent.around("vote", SelfConsistency(3))
    reply = await complete(create_app(agent, triggers=["vote"]), True, model="espy+vote", tools=[WEATHER])
    assert [call.function.arguments for call in reply.choices[0].message.tool_calls] == ['{"city": "Oslo"}']


async def test_a_remark_before_a_tool_is_streamed_and_a_direct_result_is_the_answer():
    remark = Message("assistant", "One moment.", tool_calls=[adding()])
    app = create_app(scripted(remark, "It is 3.", remark, "It is 3.", tools=[add]))
    assert text_of(await post(app)) == "It is 3."
    assert text_of(await post(app, stream=True)) == "One moment.\n\nIt is 3."
    app = create_app(scripted(remark, remark, tools=[tool(add, return_direct=True)]))
    assert text_of(await post(app)) == "3"
    assert text_of(await post(app, stream=True)) == "One moment.\n\n3"


async def test_a_sub_agents_words_are_not_streamed():
    helper = scripted("Private notes.", name="helper")
    agent = scripted(ToolCall("1", "helper", {"prompt": "Think"}), "Done.", tools=[helper.as_tool()])
    assert text_of(await post(create_app(agent), stream=True)) == "Done."


@pytest.mark.parametrize("event", [ModelEnd, ActionEnd])
async def test_a_stream_does_not_get_round_a_guardrail(event):
    def refuse(event):
        raise HTTPException(403, "Not that.")

    response = await post(create_app(scripted("The secret is 7.", listeners=[(event, refuse)])), stream=True)
    assert (response.status_code, response.json()["error"]["message"]) == (403, "Not that.")


async def test_a_stream_gives_the_text_that_a_listener_put_in_the_answers_place():
    agent = scripted("The secret is 7.")
    agent.on(ActionEnd, lambda event: setattr(event, "result", "Withheld."))
    assert text_of(await post(create_app(agent), stream=True)) == "Withheld."


async def test_after_a_handoff_the_other_agents_tools_and_prompt_are_used_with_the_clients():
    billing = scripted("12 euros.", name="billing", tools=[tool(lambda: 12, name="balance")])
    billing.system = "Billing."
    agent = scripted(ToolCall("1", "transfer_to_billing"), tools=[billing.as_handoff()])
    response = await post(create_app(agent), messages=[{"role": "system", "content": "Be kind."}, *HI])
    [request] = billing.model.requests
    assert (text_of(response), request.system) == ("12 euros.", "Billing.\n\nBe kind.")
    assert ([each.name for each in request.tools], agent.state, billing.system) == (
        ["balance"],
        {},
        "Billing.",
    )


async def test_a_clients_system_message_follows_a_prompt_that_is_a_function():
    agent = scripted("Hello.")
    agent.system = lambda fork: f"You help {fork.data}."
    app = create_app(agent, prepare=lambda request, fork: setattr(fork, "data", "Ann"))
    await post(app, messages=[{"role": "system", "content": "Be kind."}, *HI])
    assert agent.model.requests[0].system == "You help Ann.\n\nBe kind."


async def test_a_flow_may_return_any_value():
    async def count(agent, action):
        return {"letters": len(await action(agent))}

    agent = echoing()
    agent.around("count", count)
    response = await post(create_app(agent, triggers=["count"]), model="espy+count", stream=True)
    assert text_of(response) == '{"letters":5}'


# prepare


async def test_prepare_sets_a_forks_data_and_budget_or_refuses():
    budgets = {"ann": Budget(requests=2)}

    async def prepare(request, fork):
        user = (await request.json()).get("user")
        if user not in budgets:
            raise HTTPException(403, "Sign in first.")
        fork.data = user
        fork.budget = budgets[user]

    def whoami(context: ToolContext) -> str:
        return context.agent.data

    agent = scripted(ToolCall("1", "whoami"), "You are Ann.", tools=[whoami])
    app = create_app(agent, prepare=prepare)
    with pytest.raises(openai.PermissionDeniedError, match="Sign in first"):
        await complete(app, True)
    await complete(app, False, user="ann")
    assert (agent.model.requests[1].messages[-1].text, agent.data) == ("ann", None)
    with pytest.raises(openai.RateLimitError, match="budget"):
        await complete(app, False, user="ann")


async def test_a_prepare_that_returns_its_refusal_lets_nothing_through(caplog):
    agent = echoing()
    assert (await post(create_app(agent, prepare=lambda request, fork: False))).status_code == 500
    assert agent.model.requests == []
    assert "raise HTTPException" in caplog.text


# Failures


@whole_and_streamed
async def test_an_error_that_espy_has_retried_is_not_retried_by_the_sdk(server, stream):
    for _ in range(2):
        server.error(500, f"Bad key {KEY}", headers={"retry-after": "0"})
    with pytest.raises(openai.InternalServerError) as raised:
        await complete(create_app(Agent(None, server.model(max_retries=1))), stream)
    assert (raised.value.status_code, len(server.requests)) == (502, 2)


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (AuthError("SECRET", status=401), 502, "provider_error"),
        (ProviderError("SECRET", status=400), 400, "provider_error"),
        (RateLimitError("SECRET", retry_after=1.5, retryable=False), 429, "rate_limit_exceeded"),
        (ContextOverflowError("SECRET"), 400, "context_length_exceeded"),
        (RefusalError("SECRET"), 400, "content_filter"),
        (TimeoutError("SECRET"), 504, "timeout"),
        (KeyError("SECRET"), 500, "server_error"),
        (SystemExit("SECRET"), 500, "server_error"),
    ],
)
async def test_an_errors_text_goes_to_the_log_and_not_to_the_client(caplog, error, status, code):
    def fail(messages):
        raise error

    app = create_app(Agent(None, ScriptedModel(fail)))
    for stream in (False, True):
        response = await post(app, stream=stream)
        told = response.json()["error"]
        assert (response.status_code, told["code"]) == (status, code)
        assert response.headers.get("retry-after") == ("2" if status == 429 else None)
        assert "SECRET" not in response.text
        assert told["message"].split()[-1].strip(".") in caplog.text
    assert "SECRET" in caplog.text


async def test_a_failure_in_mid_stream_is_an_error_for_the_sdk(server):
    server.reply(["Half", RESET])
    with pytest.raises(openai.APIError, match="broke off"):
        await complete(create_app(Agent(None, server.model())), True)


async def test_a_call_that_needs_approval_is_an_error_and_does_not_run():
    ran = []
    agent = scripted(ToolCall("1", "pay"), tools=[tool(lambda: ran.append(1), name="pay", approval=True)])
    with pytest.raises(openai.UnprocessableEntityError, match="needs approval"):
        await complete(create_app(agent), False)
    assert (ran, agent.pending) == ([], [])


async def test_a_tool_loop_has_an_end():
    agent = Agent(None, ScriptedModel(lambda messages: ToolCall(str(len(messages)), "missing")), tools=[add])
    assert (await post(create_app(agent))).json()["error"]["code"] == "step_limit"


# Connections


@whole_and_streamed
async def test_a_hangup_cancels_every_fork(stream):
    stuck = Stuck()
    app = create_app(stuck.agent, triggers=["vote"])
    async with raw_call(app, {"model": "espy+vote", "messages": HI, "stream": stream}):
        await stuck.until(3)
    assert stuck.waiting == 0


async def test_a_silent_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr("espy.serve._chat.KEEP_ALIVE_SECONDS", 0.01)
    async with raw_call(create_app(Stuck().agent), {"model": "espy", "messages": HI, "stream": True}) as sent:
        assert (await sent.receive())["status"] == 200
        assert (await sent.receive())["body"].endswith(b"\n\n: working\n\n")


async def test_requests_at_once_do_not_wait_for_each_other_or_mix():
    everyone = anyio.Event()

    async def reply(messages):
        if len(agent.model.requests) == 20:
            everyone.set()
        await everyone.wait()
        return f"re {messages[-1].text}"

    async def ask(number):
        response = await post(
            app, messages=[{"role": "user", "content": f"{number}"}], stream=number % 2 == 0
        )
        assert text_of(response) == f"re {number}"

    agent = Agent(None, ScriptedModel(reply))
    app = create_app(agent)
    async with anyio.create_task_group() as group:
        for number in range(20):
            group.start_soon(ask, number)


async def test_replies_fit_openais_published_spec(shared):
    call = Message("assistant", "Wait.", tool_calls=[ToolCall("1", "weather", {"city": "Oslo"})])
    app = create_app(scripted(*["Hello there.", call] * 3))
    for _ in range(2):
        assert violations("CreateChatCompletionResponse", (await post(app, tools=[WEATHER])).json()) == []
    for usage in (True, True, False, False):
        chunks = events(
            await post(app, tools=[WEATHER], stream=True, stream_options={"include_usage": usage})
        )
        assert [violations("CreateChatCompletionStreamResponse", each) for each in chunks] == [[]] * len(
            chunks
        )
        assert ("usage" in chunks[-1]) is usage
    assert violations("ListModelsResponse", (await http(app).get("/v1/models")).json()) == []
    for failed in (await post(app), await post(app, model="x"), await http(app).get("/v1/embeddings")):
        assert violations("ErrorResponse", failed.json()) == []


async def test_what_one_request_writes_to_its_data_is_seen_by_no_other():
    both_prepared = Gate(2)

    async def prepare(request, agent):
        agent.data["tenant"] = request.headers["x-tenant"]
        await both_prepared.wait()

    def whose(context: ToolContext) -> str:
        """Say whose documents these are."""
        return context.data["tenant"]

    model = ScriptedModel(lambda said: said[-1].text if said[-1].role == "tool" else ToolCall("1", "whose"))
    agent = Agent(None, model, tools=[whose], data={})
    app = create_app(agent, prepare=prepare)
    answers = {}

    async def call(name):
        answers[name] = text_of(await post(app, headers={"x-tenant": name}))

    await run_together([partial(call, "a"), partial(call, "b")])
    assert (answers, agent.data) == ({"a": "a", "b": "b"}, {})


async def test_a_files_data_may_be_bare_base64():
    agent = scripted("ok")
    file = {"filename": "a.txt", "file_data": base64.b64encode(b"On Friday.").decode()}
    await post(create_app(agent), messages=[{"role": "user", "content": [{"type": "file", "file": file}]}])
    assert agent.model.requests[0].messages[0].files[0].data == b"On Friday."


async def test_allowed_tools_narrows_what_the_model_is_offered():
    agent = scripted(ToolCall("1", "weather", {"city": "Oslo"}))
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    response = await post(create_app(agent), tools=[WEATHER, clock], tool_choice=choice)
    assert response.json()["choices"][0]["finish_reason"] == "tool_calls"
    assert [each.name for each in agent.model.requests[0].tools] == ["weather"]


@whole_and_streamed
async def test_a_cut_answer_has_the_protocols_own_mark(stream):
    agent = scripted(Message("assistant", "The dose is 1", finish_reason="length"))
    response = await post(create_app(agent), stream=stream)
    assert text_of(response) == "The dose is 1"
    assert '"finish_reason":"length"' in response.text.replace(" ", "")
