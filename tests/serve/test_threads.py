"""Threads on both databases: whose they are, approvals, and runs that other workers see and stop."""

import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import attrs
import pytest
from starlette.exceptions import HTTPException

from espy import ActionEnd, ActionStart, Agent, ModelStart, Paused, ProviderError, ToolCall, ToolStart
from espy.evals import Recipe
from espy.memory import Window
from espy.serve import create_app
from espy.testing import ScriptedModel
from tests.serve.driving import http, post
from tests.serve.threads import Caller, Shop, answer, anyone, from_header, user_message


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def worker(connect, shop):
    """Makes a caller of a new worker on the one database."""

    def worker(agents=shop.agent, *, name="ann", may_approve=anyone):
        return Caller(
            create_app(agents, conversations=connect(), user=from_header, may_approve=may_approve), name
        )

    return worker


@asynccontextmanager
async def beside(caller, text, **fields):
    """Start a run. Once the block and the run have ended, the list holds the run."""
    runs = []

    async def run():
        runs.append(await caller.run(text, **fields))

    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(run)
            yield runs


async def test_a_caller_reaches_only_their_own_threads(worker, store):
    ann, bob, nested = worker(), worker(name="bob"), worker(name="ann/x")
    await ann.run("first", thread="x")
    await ann.run("second", thread="é ?#")
    await nested.run("nested")
    for id in ("x", "..%2Fann%2Fx", "%2E%2E"):
        for method, path in (("GET", ""), ("DELETE", ""), ("POST", "/stop")):
            assert (await bob.http.request(method, f"/threads/{id}{path}")).status_code in (400, 404)
    assert (await ann.http.get("/threads/x%2Ft")).status_code == 404
    assert (await bob.http.get("/threads")).json() == {"user": "bob", "threads": []}
    listed = (await ann.http.get("/threads")).json()["threads"]
    assert [(each["id"], each["title"]) for each in listed] == [("é ?#", "second"), ("x", "first")]
    await bob.run("mine", thread="x")
    assert (await ann.http.delete("/threads/x")).status_code == 204
    assert await store.ids() == ["ann/x/t", "ann/é ?#", "bob/x"]


async def test_a_caller_with_no_id_can_run_nothing(store, shop):
    app = create_app(shop.agent, conversations=store, user=from_header)
    responses = [await Caller(app, "").post("Hi"), await http(app).get("/threads"), await post(app)]
    assert [response.status_code for response in responses] == [401] * 3
    assert shop.model.requests == []


async def test_an_unchanged_thread_is_not_sent_again(worker):
    ann = worker()
    await ann.run("one")
    known = {"if-none-match": (await ann.http.get("/threads/t")).headers["etag"]}
    assert (await ann.http.get("/threads/t", headers=known)).status_code == 304
    await ann.run("two")
    assert (await ann.http.get("/threads/t", headers=known)).status_code == 200


# Approvals


async def test_an_approval_runs_once_on_whichever_worker_gets_it(worker, shop):
    [interrupt] = (await worker().run("refund 7")).interrupts
    [pending] = (await worker().thread())["pending"]
    assert pending["metadata"] == {"name": "refund", "args": {"order": 7}, "mayApprove": True}
    statuses = []

    async def approve():
        statuses.append(
            (await worker().post("refund 7", resume=answer(interrupt, approved=True))).status_code
        )

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(approve)
    assert (sorted(statuses), shop.refunded) == ([200, 409, 409, 409], [7])
    assert await worker().said() == ["refund 7", "refunded 7", "re refunded 7"]


async def test_a_spent_interrupt_cannot_approve_a_later_call_with_the_same_id(worker, shop):
    ann = worker()
    [first] = (await ann.run("refund 7")).interrupts
    await ann.run(resume=answer(first, approved=True))
    await ann.run("refund 7")
    assert (await ann.post(resume=answer(first, approved=True))).status_code == 409
    assert shop.refunded == [7]


async def test_a_wrong_decision_changes_nothing(worker, shop, store):
    ann = worker(may_approve=lambda request, call: call.args["order"] < 100)
    small, large = (await ann.run("refund 7 700")).interrupts
    before = await store.read("ann/t")
    yes = answer(small, approved=True)
    for resume, status in [
        (yes + answer("unknown", approved=True), 409),
        (yes + answer(large, approved=False), 403),
        ([{"interruptId": large, "status": "cancelled"}], 403),
        (yes + yes, 400),
        (answer(small, approved="false"), 400),
        (answer(small, approved=True, args={"order": 8}), 400),
    ]:
        assert (await ann.post(resume=resume)).status_code == status
    assert (await worker(may_approve=None).post(resume=yes)).status_code == 403
    assert (await worker(name="bob").post(resume=yes)).status_code == 409
    other = worker({"espy": shop.agent, "other": shop.agent})
    assert (await other.post(resume=yes, model="other")).status_code == 409
    assert (await store.read("ann/t"), await store.ids(), shop.refunded) == (before, ["ann/t"], [])
    assert (await ann.run(resume=yes)).interrupts == [large]
    assert shop.refunded == [7]


async def test_a_denial_tells_the_model_why_and_a_new_message_may_come_with_it(worker, shop):
    ann = worker()
    [interrupt] = (await ann.run("refund 7", id="m")).interrupts
    messages = [user_message("refund 7", "m"), user_message("bye")]
    await ann.run(messages=messages, resume=answer(interrupt, approved=False, reason="Too late."))
    assert await ann.said() == ["refund 7", "Denied: Too late.", "re Denied: Too late.", "bye", "re bye"]
    assert shop.refunded == []


async def test_a_call_waits_for_your_own_code_while_the_chat_goes_on(worker, shop, store):
    ann = worker(may_approve=None)
    interrupts = (await ann.run("refund 7")).interrupts
    assert (await ann.run("hello")).interrupts == interrupts
    async with store.open("ann/t", shop.agent) as chat:
        assert (await ann.thread())["running"]
        chat.approve(chat.pending[0].id)
        await chat.resume()
    thread = await ann.thread()
    assert await ann.said() == ["refund 7", "hello", "re hello", "refunded 7", "re refunded 7"]
    assert sum(len(each.get("toolCalls", ())) for each in thread["messages"]) == 1
    assert thread["messages"][-1]["metadata"]["usage"]["requests"] == 1
    assert (thread["pending"], thread["running"]) == ([], False)


async def test_a_call_that_could_be_either_agents_is_left_to_your_own_code(worker, shop, store):
    other = Shop()
    with pytest.raises(Paused):
        async with store.open("ann/t", other.agent) as chat:
            await chat.ask("refund 7")
    ann = worker({"espy": shop.agent, "other": other.agent})
    [pending] = (await ann.thread())["pending"]
    assert (await ann.post(resume=answer(pending["id"], approved=True))).status_code == 409
    assert (shop.refunded, other.refunded) == ([], [])


async def test_a_sub_agents_call_is_approved_like_any_other(worker, shop):
    model = ScriptedModel([ToolCall("c0", "clerk", {"prompt": "refund 7"}), "Done."])
    ann = worker(Agent(None, model, tools=[shop.agent.as_tool("clerk")]))
    [interrupt] = (await ann.run("Please.")).interrupts
    assert (await ann.run(resume=answer(interrupt, approved=True))).text == "Done."
    assert shop.refunded == [7]


async def test_with_the_model_down_an_approval_shows_its_result_and_can_be_finished(worker, shop):
    ann = worker()
    [interrupt] = (await ann.run("refund 7", id="m")).interrupts
    shop.error = ProviderError("Down.")
    run = await ann.run(resume=answer(interrupt, approved=True))
    assert (run.outcome, run.of("TOOL_CALL_RESULT")[0]["content"]) == ("provider_error", "refunded 7")
    assert (await ann.thread())["unfinished"]
    shop.error = None
    assert (await ann.run("refund 7", id="m")).text == "re refunded 7"
    assert shop.refunded == [7]


@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_a_stored_thread_of_version_2_opens_whole(address, worker, shop):
    shutil.copy(Path(__file__).parents[1] / "samples/threads-v2.db", address)
    ann = worker()
    [vote] = (await ann.thread())["messages"][1]["metadata"]["flows"]
    assert [each["text"] for each in vote["samples"]] == ["re one"] * 2
    assert (await ann.run("refund 7", id="m2")).interrupts == ["c0.6a8e80aa9fc8"]
    await ann.run(resume=answer("c0.6a8e80aa9fc8", approved=True))
    assert await ann.said() == ["one", "re one", "refund 7", "refunded 7", "re refunded 7"]


# While a run is going on


async def test_another_worker_shows_the_reply_so_far_and_its_message_waits(worker, shop, store):
    first, second = worker(), worker()
    async with beside(first, "slow"):
        await second.until_said("slow", "re ")
        [listed] = (await second.http.get("/threads")).json()["threads"]
        assert (listed["title"], listed["running"], await store.read("ann/t")) == ("slow", True, None)
        async with beside(second, "next") as runs:
            await first.until_said("slow", "re ", "next")
            shop.go = True
    assert runs[0].text == "re next"
    assert await first.said() == ["slow", "re slow", "next", "re next"]


async def test_a_message_to_the_same_worker_steers_the_run(worker, shop, store):
    ann = worker()
    async with beside(ann, "slow") as runs:
        await ann.until_said("slow", "re ")
        async with beside(ann, "also", id="m") as steers, beside(ann, "also", id="m"):
            await ann.until_said("slow", "re ", "also")
            shop.go = True
    assert (runs[0].text, steers[0].text) == ("re slowre also", "")
    assert steers[0].of("MESSAGES_SNAPSHOT")[-1]["messages"][-1]["content"] == "re also"
    assert await ann.said() == ["slow", "re slow", "also", "re also"]
    messages = (await store.read("ann/t")).messages
    assert messages.is_steer(messages[2])


async def test_a_steer_does_not_overtake_a_message_that_waits(worker, shop):
    first, second = worker(), worker()
    async with beside(first, "slow"):
        await first.until_said("slow", "re ")
        async with beside(second, "two"):
            await first.until_said("slow", "re ", "two")
            await anyio.sleep(0.2)  # It shows just before it joins the queue.
            async with beside(first, "three"):
                await first.until_said("slow", "re ", "two", "three")
                shop.go = True
    assert await first.said() == ["slow", "re slow", "two", "re two", "three", "re three"]


async def test_a_message_does_not_overtake_the_prompt_that_came_with_a_decision(worker, shop):
    began = anyio.Event()
    sent = anyio.Event()

    @shop.agent.on(ToolStart)
    async def wait(event):
        if paused:
            began.set()
            await sent.wait()

    paused = None
    shop.agent.insert_listener(Window(tokens=1))
    ann = worker()
    paused = await ann.run("refund 7")
    async with beside(ann, "two", resume=answer(paused.interrupts[0], approved=True)):
        await began.wait()
        async with beside(ann, "three"):
            while "three" not in await ann.said():
                await anyio.sleep(0.02)
            await anyio.sleep(0.1)
            sent.set()
    assert [request.messages[-1].text for request in shop.model.requests[1:]] == [
        "refunded 7",
        "two",
        "three",
    ]


@pytest.mark.parametrize("kind", [ModelStart, ActionEnd])
async def test_a_steer_that_a_listener_has_masked_is_answered_once(worker, shop, kind):
    @shop.agent.on(kind)
    def mask(event):
        messages = event.agent.messages
        messages[:] = [attrs.evolve(each, content=each.text.replace("4111", "****")) for each in messages]

    ann = worker()
    async with beside(ann, "slow"):
        while not shop.model.requests:
            await anyio.sleep(0.02)
        async with beside(ann, "card 4111") as steers:
            while "card 4111" not in await ann.said():
                await anyio.sleep(0.02)
            await anyio.sleep(0.1)
            shop.go = True
    assert (steers[0].outcome, len(shop.model.requests)) == ("success", 2)
    assert (await ann.said())[-2] == "card …"


async def test_a_steer_is_answered_even_if_the_run_pauses(worker, shop):
    reached = anyio.Event()
    steered = anyio.Event()

    async def reply(messages):
        reached.set()
        await steered.wait()
        return ToolCall("c", "refund", {"order": 7}) if len(messages) == 1 else f"re {messages[-1].text}"

    ann = worker(Agent(None, ScriptedModel(reply), tools=shop.agent.tools))
    async with beside(ann, "one") as runs:
        await reached.wait()
        async with beside(ann, "two"):
            await ann.until_said("one", "two")
            steered.set()
    assert (runs[0].text, runs[0].outcome) == ("re two", "interrupt")


async def test_a_steer_takes_its_own_turn_if_the_run_fails(worker):
    steered = anyio.Event()

    async def reply(messages):
        await steered.wait()
        return ProviderError("Down.") if messages[0].text == "one" else f"re {messages[-1].text}"

    ann = worker(Agent(None, ScriptedModel(reply)))
    async with beside(ann, "one") as runs:
        await ann.until_said("one")
        async with beside(ann, "two") as steers:
            await ann.until_said("one", "two")
            steered.set()
    assert (runs[0].outcome, steers[0].text) == ("provider_error", "re two")
    assert await ann.said() == ["two", "re two"]


async def test_a_message_during_a_run_does_not_get_round_a_check_on_prompts(worker, shop):
    @shop.agent.on(ActionStart)
    def check(event):
        if "card" in event.prompt.text:
            raise HTTPException(400, "No card numbers.")

    ann = worker()
    async with beside(ann, "slow"):
        await ann.until_said("slow", "re ")
        async with beside(ann, "card 4111") as runs:
            await ann.until_said("slow", "re ", "card 4111")
            shop.go = True
    assert runs[0].end["message"] == "No card numbers."
    assert (await ann.said(), len(shop.model.requests)) == (["slow", "re slow"], 1)


async def test_a_message_during_a_run_waits_for_a_recipe_which_may_search_for_it(store, shop):
    shop.agent.around("recipe", Recipe(instructions="Be brief."))
    app = create_app(shop.agent, conversations=store, user=from_header, triggers=["recipe"])
    ann = Caller(app, model="espy+recipe")
    async with beside(ann, "slow"):
        await ann.until_said("slow")
        async with beside(ann, "next") as runs:
            await ann.until_said("slow", "next")
            shop.go = True
    assert runs[0].text == "re next"


async def test_only_so_many_messages_wait_and_a_stop_ends_them_all(worker, store):
    ann = worker()
    texts = [str(number) for number in range(20)]
    async with AsyncExitStack() as stack:
        runs = [await stack.enter_async_context(beside(ann, "slow"))]
        await ann.until_said("slow", "re ")
        runs += [await stack.enter_async_context(beside(ann, text)) for text in texts]
        while len(await ann.said()) < 22:
            await anyio.sleep(0.02)
        assert (await ann.post("one more")).status_code == 429
        await ann.http.post("/threads/t/stop")
    assert ({run.outcome for [run] in runs}, await store.ids()) == ({"cancelled"}, [])


async def test_any_worker_stops_a_run_and_those_that_wait(worker, shop):
    first, second, third = worker(), worker(), worker()
    await first.run("kept")
    async with beside(first, "slow") as running:
        await third.until_said("kept", "re kept", "slow", "re ")
        async with beside(second, "next") as waiting:
            await third.until_said("kept", "re kept", "slow", "re ", "next")
            assert (await third.http.post("/threads/t/stop")).json() == {"stopped": True}
    assert [run.outcome for run in running + waiting] == ["cancelled"] * 2
    assert await third.said() == ["kept", "re kept"]
    assert len(shop.model.requests) == 2
    assert (await third.http.post("/threads/t/stop")).json() == {"stopped": False}
    assert (await first.run("again")).text == "re again"


async def test_deleting_a_thread_stops_its_run(worker, store):
    first, second = worker(), worker()
    await first.run("kept")
    async with beside(first, "slow") as runs:
        await second.until_said("kept", "re kept", "slow", "re ")
        assert (await second.http.delete("/threads/t")).status_code == 204
    assert (runs[0].outcome, await store.ids()) == ("cancelled", [])


# The guards


@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_the_page_needs_no_key_and_only_its_own_origin_is_allowed(store, shop):
    client = http(create_app(shop.agent, conversations=store, api_key="key"))
    page = await client.get("/")
    assert (page.status_code, page.headers["content-security-policy"]) == (200, "frame-ancestors 'none'")
    assert (await client.get("/", headers={"host": "evil.example"})).status_code == 421
    assert (await client.get("/threads")).status_code == 401
    client.headers["authorization"] = "Bearer key"
    origins = {"http://localhost": 404, "http://localhost:81": 403, "http://evil.example": 403, "null": 403}
    for origin, status in origins.items():
        assert (await client.post("/threads/t/stop", headers={"origin": origin})).status_code == status
    assert (await client.post("/agui/espy", content="{}")).status_code == 415

    any_host = http(create_app(shop.agent, conversations=store, hosts="*"))
    rebound = {"host": "evil.example", "origin": "http://evil.example"}
    assert (await any_host.post("/threads/t/stop", headers=rebound)).status_code == 403


def test_wrong_arguments_are_refused_at_once(shop):
    with pytest.raises(TypeError, match="takes a Conversations"):
        create_app(shop.agent, conversations="chat.db")
    with pytest.raises(TypeError, match="user is a function"):
        create_app(shop.agent, user="ann")
    with pytest.raises(ValueError, match="needs conversations="):
        create_app(shop.agent, may_approve=anyone)
