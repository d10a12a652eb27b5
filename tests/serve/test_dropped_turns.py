"""A listener may answer and keep nothing of the turn. The user still gets that answer."""

import pytest

from espy.memory import Forget
from tests.serve.threads import Shop, answer, anyone


@pytest.fixture
def address(tmp_path):
    return str(tmp_path / "chat.db")


async def check(agent, action):
    if agent.messages[-1].text == "off topic":
        return "No."
    if agent.messages[-1].text == "secret":
        agent.messages.pop()
        return "No."
    return await action(agent)


@pytest.fixture
def shop():
    shop = Shop(listeners=[Forget(trigger="new topic")])
    shop.agent.around("check", check)
    shop.agent.around("apart", lambda agent, action: action(agent.fork()))
    return shop


@pytest.fixture
def ann(serve, shop):
    ann = serve(shop.agent, triggers=["check", "apart"], may_approve=anyone)
    ann.model = "espy+check"
    return ann


@pytest.mark.parametrize("earlier", [[], ["one", "re one"], ["off topic", "No."]])
async def test_a_refusal_is_shown_until_the_next_turn(ann, store, earlier):
    if earlier:
        await ann.run(earlier[0])
    for _ in range(2):
        run = await ann.run("secret")
        assert run.text == run.of("MESSAGES_SNAPSHOT")[-1]["messages"][-1]["content"] == "No."
        assert await ann.said() == [*earlier, "No."]
    assert "secret" not in str(await store.read("ann/t"))
    await ann.run("two")
    assert await ann.said() == [*earlier, "two", "re two"]


async def test_a_refusal_goes_though_the_next_turn_leaves_as_many_messages(ann, shop, store):
    await ann.run("one")
    await ann.run("secret")
    async with store.open("ann/t", shop.agent) as chat:
        await chat.ask("two", "new topic")
    assert await ann.said() == ["two", "re two"]


async def test_refusals_are_shown_while_a_call_waits_and_beside_its_decision(ann):
    [interrupt] = (await ann.run("refund 7")).interrupts
    assert [(await ann.run("secret")).text for _ in range(2)] == ["No.", "No."]
    await ann.run("secret", resume=answer(interrupt, approved=True))
    assert (await ann.said())[-3:] == ["refunded 7", "re refunded 7", "No."]


async def test_a_refusal_does_not_finish_an_earlier_turn(ann, shop):
    [interrupt] = (await ann.run("refund 7", id="first")).interrupts
    shop.error = RuntimeError("Down.")
    await ann.run(resume=answer(interrupt, approved=True))
    shop.error = None
    assert (await ann.run("secret")).text == "No."
    await ann.run("refund 7", id="first")
    assert await ann.said() == ["refund 7", "refunded 7", "re refunded 7"]


async def test_an_approval_is_answered_though_its_fork_is_not_adopted(ann, shop):
    ann.model = "espy+apart"
    [interrupt] = (await ann.run("refund 7")).interrupts
    await ann.run("Any news?")
    run = await ann.run(resume=answer(interrupt, approved=True))
    assert run.text == (await ann.said())[-1] == "re refunded 7"
    assert shop.refunded == [7]
