"""Whatever happens to the messages happens to the state."""

import collections
import copy
import json
import pickle
import random

import anyio
import pytest

from espy import Agent, Note, ProviderError, StorageError, ToolContext, io_completion, tool
from espy.batch import run_batch
from espy.conversations import Conversations
from espy.flows import BestOfN, Refine, SelfConsistency, fan_out
from espy.observe import Trace
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted
from tests.state.helpers import call, note, results

DOWN = ProviderError("Down.", status=400)
LOOP = []
LOOP.append(LOOP)
NOT_JSON = {
    "a set": {1},
    "a tuple": [(1, 2)],
    "an int key": {"a": {1: 2}},
    "nan": float("nan"),
    "a defaultdict": collections.defaultdict(list),
    "bytes": b"x",
    "a cycle": LOOP,
    "too deep": json.loads("[" * 60 + "]" * 60),
    "too large": "x" * 1_000_001,
}
not_json = pytest.mark.parametrize("value", NOT_JSON.values(), ids=NOT_JSON)


def noting(*replies, **options):
    return scripted(*replies, tools=[note], state={"todo": []}, **options)


async def test_a_tool_changes_it_in_place_and_the_model_never_sees_it():
    agent = scripted(call("note", task="pack"), "Done.", tools=[note], state={"todo": [], "pin": "8642"})
    await agent.ask("Plan.")
    assert agent.state == {"todo": ["pack"], "pin": "8642"}
    assert "8642" not in repr(agent.model.requests)


def test_an_agent_copies_what_it_is_given():
    given = {"todo": []}
    agent = echoing(state=given)
    agent.state["todo"].append(1)
    assert given == {"todo": []} and echoing().state == {}


def test_a_fork_has_its_own_and_adopt_takes_it():
    agent = echoing(state={"todo": [], "same": {}, "gone": 1})
    state, todo, same = agent.state, agent.state["todo"], agent.state["same"]
    fork = agent.fork()
    todo.append("parent")
    fork.state["todo"].append("fork")
    del fork.state["gone"]
    assert (agent.state["todo"], fork.state["todo"]) == (["parent"], ["fork"])
    agent.adopt(fork)
    fork.state["todo"].append("later")
    assert state == {"todo": ["fork"], "same": {}}
    assert agent.state is state and state["same"] is same


def test_a_change_of_type_alone_is_a_change():
    agent = echoing(state={"n": 1})
    agent.state["n"] = True
    assert agent.fork().state["n"] is True


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_a_copy_of_an_agent_has_its_own(copier):
    agent = scripted(state={"todo": []})
    agent.state["todo"].append(1)
    twin = copier(agent)
    twin.state["todo"].append(2)
    assert (agent.state, twin.fork().state) == ({"todo": [1]}, {"todo": [1, 2]})


async def test_a_failure_rolls_it_back_as_far_as_the_messages():
    async def work(agent):
        agent.state["before"] = True
        await agent.ask("Plan.")
        agent.state["after"] = True
        await agent.ask("More.")

    agent = noting(DOWN, call("note", task="a"), "Done.", DOWN)
    with pytest.raises(ProviderError):
        await agent.do_action(work)
    assert (agent.state, list(agent.messages)) == ({"todo": []}, [])
    with pytest.raises(ProviderError):
        await agent.do_action(work)
    assert (agent.state, agent.messages[-1].text) == ({"todo": ["a"], "before": True}, "noted")


async def test_a_vote_keeps_only_the_winners():
    words = iter(["b", "a", "a"])

    def reply(messages):
        if messages[-1].role == "user":
            return call("note", task=next(words))
        return messages[-2].tool_calls[0].args["task"]

    agent = Agent(None, ScriptedModel(reply), tools=[note], state={"todo": []})
    agent.around("vote", SelfConsistency(3))
    assert await agent.ask("Plan.", "vote") == "a"
    assert agent.state == {"todo": ["a"]}


async def test_a_checker_reads_it_and_its_changes_are_dropped():
    def score(fork, result):
        fork.state["todo"].append("checked")
        return len(fork.state["todo"])

    agent = noting(call("note", task="a"), "Done.")
    agent.around("best", BestOfN(1, score))
    await agent.ask("Plan.", "best")
    assert agent.state == {"todo": ["a"]}


async def test_each_try_of_a_refine_starts_from_the_last_ones():
    def check(fork, result):
        done = len(fork.state["todo"]) == 2
        fork.state["todo"].append("checked")
        return None if done else "One more."

    agent = noting(call("note", task="a"), "One.", call("note", task="b"), "Two.")
    agent.around("refine", Refine(check))
    assert await agent.ask("Plan.", "refine") == "Two."
    assert agent.state == {"todo": ["a", "b"]}


async def test_each_item_of_a_batch_starts_from_the_agents_and_another_start_is_refused(tmp_path):
    async def add(agent, item):
        agent.state["todo"].append(item)
        return agent.state["todo"]

    path = tmp_path / "out.jsonl"
    await run_batch(add, [1, 2], path, agent=echoing(state={"todo": [0]}), progress=False)
    assert sorted(json.loads(line)["result"] for line in path.read_text().splitlines()) == [[0, 1], [0, 2]]
    with pytest.raises(StorageError, match="another starting state"):
        await run_batch(add, [1, 2], path, agent=echoing(state={"todo": [9]}), progress=False)


def test_a_save_keeps_it_and_load_supplies_only_new_keys(tmp_path):
    agent = echoing(state={"todo": ["é\ud800"], "n": 2**70})
    agent.save(tmp_path / "agent.json")
    loaded = Agent.load(tmp_path / "agent.json", state={"todo": [], "new": 1})
    assert loaded.state == {**agent.state, "new": 1}


@pytest.mark.parametrize("damage", [{"state": [1]}, {"inbox": [1]}, {"steers": [5]}])
def test_a_damaged_save_is_refused(damage):
    with pytest.raises(StorageError, match="damaged"):
        Agent.from_dict(echoing().to_dict() | damage)


async def test_a_trace_shows_each_change_at_the_step_that_made_it(tmp_path):
    async def work(agent):
        await agent.ask("Plan.")
        del agent.state["todo"]

    with Trace(tmp_path / "trace.jsonl") as trace:
        await noting([call("note", task="a"), call("note", task="b")], "Done.", listeners=[trace]).do_action(
            work
        )
    records = [json.loads(line) for line in (tmp_path / "trace.jsonl").read_text().splitlines()]
    names = {each["id"]: each["name"] for each in records if each.get("type") in ("action", "tool")}
    assert [(names[each["id"]], each["data"]) for each in records if each.get("type") == "note"] == [
        ("work", {"changed": {"todo": []}}),
        ("note", {"changed": {"todo": ["a"]}}),
        ("note", {"changed": {"todo": ["a", "b"]}}),
        ("work", {"removed": ["todo"]}),
    ]


async def test_an_agent_with_no_state_makes_no_note():
    notes = []
    agent = echoing(listeners=[(Note, notes.append)])
    assert agent.state == {}
    await agent.ask("Hi")
    assert notes == []


@not_json
def test_a_bad_value_is_refused_at_the_start(value):
    with pytest.raises(ValueError, match=r"state\['bad'\]"):
        echoing(state={"fine": 1, "bad": value})


@not_json
async def test_a_tool_that_makes_a_bad_change_fails_and_only_that_change_is_undone(value):
    def spoil(ctx: ToolContext):
        ctx.agent.state["fine"] = 1
        ctx.agent.state["todo"].append(value)

    agent = scripted(call("spoil"), "Oh.", tools=[spoil], state={"todo": ["a"]})
    await agent.ask("Go.")
    assert agent.messages[2].is_error and "state['todo']" in agent.messages[2].text
    assert agent.state == {"todo": ["a"], "fine": 1}


async def test_the_tool_beside_it_is_not_blamed():
    spoilt, finished = anyio.Event(), anyio.Event()

    async def spoil(ctx: ToolContext):
        ctx.agent.state["bad"] = {1}
        spoilt.set()
        await finished.wait()
        await anyio.wait_all_tasks_blocked()

    async def behave(ctx: ToolContext):
        await spoilt.wait()
        ctx.agent.state["good"] = ctx.agent.fork().state.get("bad")
        finished.set()

    agent = scripted([call("spoil"), call("behave")], "Oh.", tools=[spoil, behave])
    await agent.ask("Go.")
    assert [each.is_error for each in agent.messages.filter("tool")] == [True, False]
    assert agent.state == {"good": None}


@pytest.mark.parametrize("use", ["ask", "fork", "save", "action"])
async def test_a_bad_change_of_your_own_is_raised_once_and_undone(use):
    async def spoil(agent):
        await io_completion(agent)
        agent.state[7] = "x"

    agent = echoing(state={"n": 1})
    if use != "action":
        agent.state[7] = "x"
    uses = {"ask": lambda: agent.ask("Hi"), "fork": agent.fork, "save": agent.to_dict}
    with pytest.raises(ValueError, match=r"state\[7\] is not JSON"):
        await uses.get(use, lambda: agent.do_action(spoil, prompt="Hi"))()
    assert (agent.state, list(agent.messages)) == ({"n": 1}, [])
    assert await agent.ask("Hi") == "re Hi"


async def test_the_key_that_grew_is_the_one_that_is_too_large():
    agent = echoing(state={"big": "x" * 900_000, "small": ""})
    agent.state["small"] = "x" * 200_000
    with pytest.raises(ValueError, match=r"state\['small'\].*1,000,000"):
        agent.fork()


async def test_forks_that_run_at_once_never_see_each_other():
    async def work(fork, number):
        for _ in range(3):
            fork.state["todo"].append(number)
            await fork.ask("Hi")
        return fork.state["todo"]

    assert await fan_out(echoing(state={"todo": []}), work, range(20)) == [[n] * 3 for n in range(20)]


@pytest.mark.parametrize("seed", range(20))
async def test_the_state_always_matches_the_messages(seed):
    """Each change also leaves a message. After any forks, adoptions and failures, the two must agree."""
    chance = random.Random(seed)

    @tool(repeatable=True, sequential=True)
    def mark(ctx: ToolContext, word: str):
        ctx.agent.state["log"]["words"].append(word)
        return word

    async def wander(agent, depth):
        for _ in range(chance.randint(1, 5)):
            word = f"w{chance.random()}"
            match chance.choice(["push", "tool", "nest", "adopt", "drop", "fail"][: 6 if depth < 4 else 2]):
                case "push":
                    agent.messages.push(word)
                    agent.state["log"]["words"].append(word)
                case "tool":
                    await agent.run_tools([call("mark", word=word)])
                case "nest":
                    await attempt(agent, depth)
                case "fail":
                    raise KeyError
                case move:
                    fork = agent.fork()
                    await attempt(fork, depth)
                    if move == "adopt":
                        agent.adopt(fork)

    async def attempt(agent, depth):
        try:
            await agent.do_action(wander, depth + 1)
        except KeyError:
            agent = Agent.from_dict(agent.to_dict())
        assert agent.state["log"]["words"] == [message.text for message in agent.messages]

    agent = echoing(tools=[mark], state={"log": {"words": []}})
    for _ in range(10):
        await attempt(agent, 0)


async def test_a_failed_tools_valid_changes_stay_as_its_result_does():
    def half(ctx: ToolContext):
        ctx.agent.state["tried"] = True
        raise RuntimeError("no")

    agent = scripted(call("half"), "Oh.", tools=[half])
    await agent.ask("Go.")
    assert (agent.state, results(agent)) == ({"tried": True}, ["RuntimeError: no"])


@pytest.mark.parametrize("reads_first", [False, True])
async def test_a_tool_that_only_reads_a_key_is_not_blamed_for_it(reads_first):
    turns = [anyio.Event(), anyio.Event()]

    async def take_turn(number, use):
        if number:
            await turns[0].wait()
        use()
        turns[number].set()
        await turns[1].wait()

    async def spoil(ctx: ToolContext):
        await take_turn(reads_first, lambda: ctx.agent.state["todo"].append({1}))
        await anyio.wait_all_tasks_blocked()

    async def read(ctx: ToolContext):
        await take_turn(not reads_first, lambda: ctx.agent.state["todo"])

    agent = scripted([call("spoil"), call("read")], "Oh.", tools=[spoil, read], state={"todo": []})
    await agent.ask("Go.")
    assert [each.is_error for each in agent.messages.filter("tool")] == [True, False]


@pytest.mark.parametrize("way", ["store", "save"])
async def test_an_old_conversation_gets_a_new_starting_key_and_no_removed_one_back(tmp_path, way):
    store = Conversations(tmp_path / "chats.db")
    saved = echoing().to_dict()
    for start in ({"coupon": 1}, {"coupon": 1, "todo": []}, {"coupon": 1, "todo": []}):
        async with store.open("ada", echoing(state=start)) as chat:
            agent = chat if way == "store" else Agent.from_dict(saved, state=start)
            seen = dict(agent.state)
            agent.state.pop("coupon", None)
            saved = agent.to_dict()
    assert seen == {"todo": []}
