import sys

import pytest

from espy import Agent, Paused, tool
from espy.testing import ScriptedModel
from espy.toolkits import MCP, ToolSearch
from tests.helpers import scripted
from tests.state.helpers import call, offered, results

WISHES = {
    "create": "add a {}",
    "get": "show one {}",
    "list": "all {}s",
    "update": "edit my {}",
    "delete": "erase the {}",
}


def named(name, **options):
    return tool(lambda: name, name=name, description=f"About {name}.", **options)


async def test_of_150_tools_on_a_real_server_the_right_one_is_found_and_run_and_ten_at_most_are_offered():
    pytest.importorskip("mcp")
    from tests.toolkits import many_tools_server

    def reply(messages):
        last = messages[-1]
        if last.role == "user":
            return call("find_tools", query=last.text)
        return call(wanted, id="7") if last.name == "find_tools" else last.text

    async with MCP(command=sys.executable, args=[many_tools_server.__file__]) as office:
        assert len(office.tools) == 150
        agent = Agent(None, ScriptedModel(reply), tools=[ToolSearch(office)])
        for thing in many_tools_server.THINGS:
            for verb, wish in WISHES.items():
                wanted = f"{verb}_{thing}"
                assert await agent.ask(wish.format(thing)) == f"{wanted} ran on 7"
    assert offered(agent.model.requests[0]) == ["find_tools"]
    assert max(len(request.tools) for request in agent.model.requests) == 10


async def test_a_tool_cannot_run_before_it_is_found_and_other_conversations_have_not_found_it():
    replies = [call("kettle"), call("find_tools", query="kettle"), call("kettle"), "Done."]
    agent = scripted(*replies, tools=[ToolSearch([named("kettle"), named("lamp")])])
    other = agent.fork()
    await agent.ask("Go.")
    assert results(agent)[0].endswith("The tools are: find_tools.") and results(agent)[2] == "kettle"
    assert (agent.state, other.state) == ({"espy.tools": ["kettle"]}, {})


async def test_a_found_tool_keeps_its_approval_and_stays_while_its_call_is_pending():
    search = ToolSearch([named("kettle", approval=True), named("lamp"), named("door")], k=1)
    replies = [
        call("find_tools", query="kettle"),
        call("kettle"),
        call("find_tools", query="lamp"),
        "Ok.",
        "Hot.",
    ]
    agent = scripted(*replies, tools=[search])
    with pytest.raises(Paused):
        await agent.ask("Go.")
    await agent.ask("Meanwhile.", keep_pending=True)
    agent = Agent.from_dict(agent.to_dict(), model=agent.model, tools=[search])
    agent.approve(agent.pending[0].id)
    await agent.resume()
    assert results(agent)[-1] == "kettle"


async def test_a_speculative_fork_refuses_a_found_tool_that_is_not_repeatable():
    agent = scripted(call("find_tools", query="kettle"), tools=[ToolSearch([named("kettle")])])
    with pytest.raises(ValueError, match="kettle may have side effects"):
        await agent.fork(speculative=True).ask("Go.")


async def test_a_disabled_tool_and_a_query_that_fits_nothing_find_nothing():
    replies = [[call("find_tools", query=query) for query in ("kettle", "", "zebra " * 10_000)], "Ok."]
    agent = scripted(*replies, tools=[ToolSearch([named("kettle", enabled=lambda agent: False)])])
    await agent.ask("Go.")
    assert results(agent) == 3 * ["No tool fits that. Try other words."]


def test_k_is_a_count():
    with pytest.raises(ValueError, match="k must be"):
        ToolSearch([], k=0)
