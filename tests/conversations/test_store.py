"""Opening, storing, branching and deleting conversations, on both databases."""

import copy
import random
import time

import anyio
import pytest

from espy import (
    ActionTimeoutError,
    Agent,
    Image,
    Message,
    Paused,
    ProviderError,
    StorageError,
    ToolCall,
    ToolEnd,
    Usage,
    tool,
)
from espy.testing import ScriptedModel
from tests.conversations.databases import count_messages, query, size_on_disk
from tests.helpers import echoing, scripted, texts

REFUND = ToolCall("c1", "refund", {"order": 7})


@tool(approval=True)
def refund(order: int) -> str:
    return f"refunded {order}"


async def stored(store, id):
    async with store.open(id, echoing()) as chat:
        return texts(chat)


async def say(store, id, *prompts):
    async with store.open(id, echoing()) as chat:
        for prompt in prompts:
            await chat.ask(prompt)


async def after_a_crash(store, id):
    """What is in the database now, although the conversation is open."""
    await store.branch(id, "peek")
    try:
        return await stored(store, "peek")
    finally:
        await store.delete("peek")


async def test_a_conversation_goes_on_elsewhere_with_that_agents_setup(store, connect):
    first = echoing(messages=[Message("assistant", "Hello.")])
    async with store.open("ann", first) as chat:
        await chat.ask("a")
    await say(store, "bob", "b")

    second = scripted("again", messages=[Message("assistant", "Welcome.")])
    second.system = "New rules."
    async with connect().open("ann", second) as chat:
        await chat.ask("c")

    assert texts(chat) == ["Hello.", "a", "re a", "c", "again"]
    assert second.model.requests[0].system == "New rules."
    assert (chat.usage.requests, second.usage.requests) == (2, 1)
    assert texts(first) == ["Hello."]
    assert await store.ids() == ["ann", "bob"]


async def test_looking_or_failing_starts_no_conversation(store):
    assert await stored(store, "ann") == []
    with pytest.raises(ProviderError):
        async with store.open("ann", scripted(ProviderError("down"))) as chat:
            await chat.ask("a")
    assert await store.ids() == []


async def test_odd_ids_and_messages_come_back_whole(store, connect):
    odd = [
        "'; DROP TABLE espy_messages; --",
        'a"b?%s{now}',
        "a\0b",
        "a\0c",
        "\ud83d",
        "\ud83d\ude00",
        "😀",
        "A",
        "a",
    ]
    for text in odd:
        messages = [
            Message("user", [text, Image.from_url("data:image/png;base64,iVBORw0KGgo=")], name=text),
            Message(
                "assistant", text, tool_calls=[ToolCall(text, text, {text: [text], "a": 1})], echo={"x": text}
            ),
            Message("assistant", usage=Usage(requests=1, input_tokens=3, cost=0.0), reasoning=text),
        ]
        async with store.open(text, echoing()) as chat:
            chat.messages = messages
        async with connect().open(text, echoing()) as chat:
            assert chat.messages == messages
    assert await store.ids() == sorted(odd)


async def test_it_is_stored_as_each_outermost_action_ends(store):
    seen = []

    async def twice(chat):
        chat.messages.push("a note", transient=True)
        await chat.ask("b")
        seen.append(await after_a_crash(store, "ann"))
        await chat.ask("c")

    async with store.open("ann", echoing()) as chat:
        await chat.ask("a")
        await chat.do_action(twice)
        seen.append(await after_a_crash(store, "ann"))
    assert seen == [["a", "re a"], ["a", "re a", "b", "re b", "c", "re c"]]


@pytest.mark.parametrize("where", ["agent", "fork"])
async def test_it_is_stored_before_and_after_a_tool_with_side_effects(store, where):
    seen = []

    async def pay():
        seen.append(await after_a_crash(store, "ann"))
        return "card 1234"

    async def model(messages):
        if len(messages) == 1:
            return ToolCall("c", "pay")
        seen.append(await after_a_crash(store, "ann"))
        raise ProviderError("down")

    agent = echoing(tools=[pay], listeners=[(ToolEnd, lambda event: setattr(event, "result", "card ****"))])
    agent.model = type(agent.model)(model)
    agent.around("agent", lambda agent, action: action(agent))
    agent.around("fork", lambda agent, action: action(agent.fork()))
    async with store.open("ann", agent) as chat:
        with pytest.raises(ProviderError):
            await chat.ask("Pay.", where)
    assert seen == [["Pay.", "", "interrupted, outcome unknown"], ["Pay.", "", "card ****"]]
    assert await stored(store, "ann") == texts(chat) == seen[-1]


async def test_an_approval_waits_and_then_runs_its_call_once(store, connect):
    runs = []
    agent = scripted(REFUND, "Soon.", "Done.", tools=[refund])
    agent.on(ToolEnd, lambda event: runs.append(event.result))
    with pytest.raises(Paused):
        async with store.open("ann", agent) as chat:
            await chat.ask("Refund 7.")
    async with connect().open("ann", agent) as chat:
        await chat.ask("When?", keep_pending=True)
    assert await connect().pending() == {"ann": [REFUND]}

    async def worker():
        async with connect().open("ann", agent) as chat:
            for call in chat.pending:
                chat.approve(call.id)
                await chat.resume()

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(worker)
    assert runs == [None, "refunded 7"]
    assert await store.pending() == {}


async def test_a_sub_agents_pending_call_is_kept_too(store, connect):
    clerk = scripted(REFUND, "Refunded.", tools=[refund], name="clerk")
    agent = scripted(ToolCall("s", "clerk", {"prompt": "7"}), "Done.", tools=[clerk.as_tool()])
    with pytest.raises(Paused):
        async with store.open("ann", agent) as chat:
            await chat.ask("Refund 7.")
    assert await store.pending() == {"ann": [REFUND]}
    async with connect().open("ann", agent) as chat:
        chat.approve("c1")
        assert await chat.resume() == "Done."
    assert clerk.model.requests[-1].messages[-1].text == "refunded 7"


async def test_neither_a_branch_nor_a_leftover_fork_can_use_an_approval(store):
    agent = scripted(REFUND, tools=[refund])
    async with store.open("ann", agent) as chat:
        with pytest.raises(Paused):
            await chat.ask("Refund 7.")
        chat.approve("c1")
    await store.branch("ann", "copy")
    assert await store.pending() == {"copy": [REFUND]}
    with pytest.raises(StorageError, match="block has ended"):
        await chat.fork().resume()


async def test_holders_take_turns_in_order_and_may_time_out(store, connect, address):
    async with anyio.create_task_group() as group, store.open("ann", echoing()) as chat:
        for number in range(3):
            group.start_soon(say, connect(), "ann", str(number))
            while query(address, "SELECT count(*) FROM espy_leases") != [(number + 2,)]:
                await anyio.sleep(0.005)
        with pytest.raises(ActionTimeoutError, match=r"'ann'.*open elsewhere"):
            async with connect().open("ann", echoing(), timeout=0.02):
                pass
        await say(store, "bob", "free")
        await chat.ask("first")
    assert (await stored(store, "ann"))[::2] == ["first", "0", "1", "2"]


async def test_a_cancelled_holder_keeps_its_finished_turns_and_frees_the_conversation(store, connect):
    with anyio.CancelScope() as scope:
        async with store.open("ann", echoing()) as chat:
            await chat.ask("a")
            scope.cancel()
            await chat.ask("b")
    async with connect().open("ann", echoing(), timeout=0) as chat:
        assert texts(chat) == ["a", "re a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_lease_outlasts_a_blocked_event_loop(connect, address):
    async with connect(lease=0.2).open("ann", echoing()):
        first = query(address, "SELECT expires FROM espy_leases")
        deadline = time.monotonic() + 30
        while query(address, "SELECT expires FROM espy_leases") == first:
            assert time.monotonic() < deadline
            time.sleep(0.02)


async def test_a_holder_that_has_lost_it_writes_nothing_and_runs_no_tool(store, connect, address):
    runs = []
    agent = scripted("late", ToolCall("c", "pay"), tools=[tool(lambda: runs.append(1), name="pay")])
    with pytest.raises(StorageError, match="another holder"):
        async with store.open("ann", agent) as chat:
            query(address, "UPDATE espy_leases SET expires = 0")
            await say(connect(), "ann", "winner")
            with pytest.raises(StorageError, match="another holder"):
                await chat.ask("a")
            assert texts(chat) == []
            await chat.ask("b")
    assert runs == []
    assert texts(chat)[-1].startswith("Not run")
    assert await stored(store, "ann") == ["winner", "re winner"]


async def test_a_half_read_stream_is_finished_and_a_closed_chat_refuses_actions(store):
    async with store.open("ann", echoing()) as chat:
        stream = await chat.ask_stream("a b c")
        await anext(stream)
    assert await stored(store, "ann") == ["a b c", "re a b c"]
    with pytest.raises(StorageError, match="block has ended"):
        await chat.ask("d")
    assert await chat.fork().ask("e") == "re e"
    assert await copy.deepcopy(chat).ask("e") == "re e"


async def test_a_branch_copies_no_message_and_outlives_its_source(store, address):
    await say(store, "ann", "a", "b")
    await store.branch("ann", "copy")
    assert count_messages(address) == 4
    await say(store, "ann", "c")
    await say(store, "copy", "d")
    await store.delete("ann")
    assert await stored(store, "ann") == []
    assert await stored(store, "copy") == ["a", "re a", "b", "re b", "d", "re d"]
    assert count_messages(address) == 6
    with pytest.raises(ValueError, match="no conversation 'ann'"):
        await store.branch("ann", "other")
    with pytest.raises(ValueError, match="already exists"):
        await store.branch("copy", "copy")
    await store.delete("copy")
    await store.delete("copy")
    assert count_messages(address) == 0


async def test_a_turn_writes_only_what_is_new_even_when_old_turns_are_dropped(store, connect, address):
    await say(store, "ann", "a", "b")
    before = query(address, "SELECT * FROM espy_messages ORDER BY place")
    async with connect().open("ann", echoing()) as chat:
        del chat.messages[:2]
        await chat.ask("c")
    after = query(address, "SELECT * FROM espy_messages ORDER BY place")
    assert after[:2] == before[2:]
    assert len(after) == 4


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_any_edits_branches_and_deletes_match_plain_lists(connect, address):
    rng = random.Random(7)
    stores = [connect(), connect()]
    expected = {}
    for step in range(70):
        store = rng.choice(stores)
        id, other = rng.sample("abcd", 2)
        if rng.random() < 0.1:
            await store.delete(id)
            expected.pop(id, None)
        elif id in expected and other not in expected:
            await store.branch(id, other)
            expected[other] = expected[id]
        else:
            async with store.open(id, echoing()) as chat:
                assert texts(chat) == expected.get(id, [])
                start = rng.randint(0, len(chat.messages))
                moved = rng.sample(list(chat.messages), min(len(chat.messages), rng.randint(0, 2)))
                chat.messages[start : start + rng.randint(0, 3)] = [*moved, Message("user", str(step))]
            expected[id] = texts(chat)
    assert {id: await stored(connect(), id) for id in await store.ids()} == expected
    for id in expected:
        await store.delete(id)
    assert count_messages(address) == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("length", [5, 2100])
async def test_it_takes_at_most_twice_the_text_and_300_bytes_a_message(store, address, length):
    rng = random.Random(length)
    await say(store, "first", "a")
    before = size_on_disk(address)
    usage = Usage(requests=1, input_tokens=12345, output_tokens=678, cost=0.0123)
    async with store.open("ann", echoing()) as chat:
        for _ in range(500):
            text = "".join(rng.choices('abcdefghijklmnopqrstuvwxyz "\n\0я', k=length))
            chat.messages.push(Message("assistant", text, usage=usage, finish_reason="stop"))
    allowed = sum(2 * len(message.text.encode()) + 300 for message in chat.messages)
    assert size_on_disk(address) - before <= allowed


@pytest.mark.parametrize(
    ("id", "error"), [(7, TypeError), (None, TypeError), ("", ValueError), ("é" * 501, ValueError)]
)
@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_a_wrong_id_is_refused(store, id, error):
    with pytest.raises(error, match="An id"):
        await stored(store, id)


async def test_read_gives_a_copy_of_what_is_stored_and_waits_for_no_holder(connect):
    store, other = connect(), connect()
    assert await other.read("ann") is None
    agent = Agent(
        None, ScriptedModel(["b", ToolCall("c", "refund", {"order": 7})]), tools=[refund], state={"n": [1]}
    )
    async with store.open("ann", agent) as chat:
        await chat.ask("a")
        first = await other.read("ann")
        assert (first.messages, first.pending, first.state) == (chat.messages, [], {"n": [1]})
        first.messages.clear()
        first.state["n"].clear()
        with pytest.raises(Paused):
            await chat.ask("c")
        second = await other.read("ann")
    assert (second.messages, second.pending, second.usage) == (chat.messages, chat.pending, chat.usage)
    assert second.state == {"n": [1]}


async def test_read_never_sees_half_of_a_write(connect):
    store, other = connect(), connect()
    seen = set()

    async def keep_reading():
        while True:
            if found := await other.read("ann"):
                assert {message.text for message in found.messages} == {found.state["turn"]}
                seen.add(found.state["turn"])

    async with anyio.create_task_group() as group:
        group.start_soon(keep_reading)
        for turn in map(str, range(60)):
            async with store.open("ann", Agent(None, ScriptedModel([]))) as chat:
                chat.messages = [Message("user", turn) for _ in range(5)]
                chat.state["turn"] = turn
        group.cancel_scope.cancel()
    assert seen
