"""Imports and pickles that name the modules of the first release keep working."""

import inspect
import json
import pickle
import subprocess
import sys
import typing
from importlib import import_module
from unittest.mock import Mock

import pytest

import espy
from espy import Agent, BudgetError, Message, Paused, ToolCall, react
from espy.flows import Node
from espy.testing import ScriptedModel
from tests import pickled
from tests.loopback import KEY, WIRES
from tests.pickled import load

pytestmark = pytest.mark.anyio

# Each exported name, and the module that defined it in the release.
RELEASED = json.loads(pickled.SAMPLE.with_name("modules-v1.json").read_text())


def test_each_name_imports_from_the_module_that_defined_it():
    for path, old_module in RELEASED.items():
        package, _, name = path.rpartition(".")
        assert getattr(import_module(old_module), name) is getattr(import_module(package), name), path


def test_each_class_and_function_gives_its_package_as_its_module():
    for path in RELEASED:
        package, _, name = path.rpartition(".")
        value = getattr(import_module(package), name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__module__ == package, path


def test_an_old_path_can_be_the_first_import_of_a_program():
    program = (
        "import espy.stack\n"
        "from espy.react import react\n"
        "import espy.react, espy.react_text\n"
        "from espy import messages\n"
        "assert espy.stack.MessageStack is espy.MessageStack\n"
        "assert messages.Message is espy.messages.Message is espy.Message\n"
        "assert espy.react is react and callable(espy.react_text)\n"
        "import sys\n"
        "assert 'espy.providers.wires.chat' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_name_that_an_old_module_never_had_is_an_import_error():
    with pytest.raises(ImportError, match="Nothing"):
        from espy.messages import Nothing
    with pytest.raises(ImportError, match="Nothing"):
        from espy.providers.chat import Nothing  # noqa: F401


def test_the_annotations_of_an_exported_class_still_resolve():
    assert typing.get_type_hints(Message)["tool_calls"] == tuple[ToolCall, ...]
    assert typing.get_origin(typing.get_type_hints(Node)["children"]) is list


def test_a_new_pickle_names_no_private_module():
    data = pickle.dumps(Message("assistant", "On it.", tool_calls=[pickled.PAY]))
    assert b"espy._" not in data


@pytest.mark.parametrize("name", pickled.values())
def test_a_value_loads_equal(name):
    assert load(name) == pickled.values()[name]


@pytest.mark.parametrize("name", pickled.errors())
def test_an_error_loads_with_its_attributes(name):
    loaded = load(name)
    expected = pickled.errors()[name]
    assert type(loaded) is type(expected)
    assert str(loaded) == "It failed."
    for attribute in vars(expected):
        assert getattr(loaded, attribute) == getattr(expected, attribute)


def test_errors_of_internal_classes_load():
    assert isinstance(load("error of validate"), ValueError)
    assert isinstance(load("error of a budget"), BudgetError)
    assert isinstance(load("error of a budget"), espy.IncompleteReplyError)


def test_a_function_validates():
    assert load("Function").validate({"city": "Oslo"}) == {"city": "Oslo"}


async def test_a_new_agent_runs_its_tool():
    agent = load("new Agent")
    assert await agent.ask("Pay 5.") == "Paid."
    assert agent.messages[-2].text == "paid 5"


async def test_a_paused_agent_keeps_everything_and_goes_on():
    agent = load("paused Agent")
    assert (agent.name, agent.data) == ("clerk", {"user": 7})
    assert agent.usage.requests == agent.budget.spent.requests == 2
    assert [call.id for call in agent.pending] == ["p"]

    agent.approve("p")
    assert await agent.do_action(react) == "Done."
    assert sorted(each.text for each in agent.messages.filter("tool")) == ["paid 5", "seen"]
    assert await agent.fork().ask("Thanks.", trigger="count") == "Bye."
    assert agent.budget.spent.requests == 4

    agent.model = ScriptedModel([pickled.PAY])
    with pytest.raises(Paused):  # Its listener still guards the tool.
        await agent.ask("Pay again.")


async def test_an_approval_given_before_pickling_holds():
    agent = load("approved Agent")
    assert await agent.do_action(react) == "Done."
    assert "paid 5" in [each.text for each in agent.messages]


def test_a_handle_calls_its_listener():
    handle = load("Handle")
    event = Mock(call=pickled.PAY)
    handle(event)
    event.pause.assert_called_once()
    handle.remove()


@pytest.mark.parametrize("wire", WIRES)
async def test_an_agent_that_has_called_a_model_calls_it_again(wire, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    agent = load(f"Agent on {wire}", server)
    server.reply("Again.")
    assert await agent.ask("Once more.") == "Again."
    assert "Hello." in json.dumps(server.requests[-1].messages)


async def test_an_embedding_model_embeds(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    [vector] = await load("EmbeddingModel", server).embed(["a"])
    assert list(vector) == server.embed("a")


@pytest.mark.parametrize("name", pickled.models())
def test_a_model_keeps_its_settings(name):
    loaded = load(name)
    expected = pickled.models()[name]
    assert repr(loaded) == repr(expected)
    assert repr(loaded.fallback) == repr(expected.fallback)
    assert loaded.price == expected.price


def test_a_buffer_keeps_its_transient_message():
    stack = load("MessageStack")
    assert [stack.is_transient(each) for each in stack] == [False, False, True]
    stack.push("More.")
    assert [each.text for each in stack.copy()] == ["Hi.", "Hello.", "For now.", "More."]


async def test_a_budget_keeps_what_was_spent():
    agent = Agent(None, ScriptedModel(["One.", "Two."], price=espy.Price(1, 2)), budget=load("Budget"))
    assert await agent.ask("Count.") == "One."
    with pytest.raises(BudgetError):
        await agent.ask("Count.")


async def test_tools_run():
    model = ScriptedModel([[ToolCall("s", "send", {"amount": 3}), pickled.LOOK], "Done."])
    agent = Agent(None, model, tools=[load("Tool"), *load("Toolbox")])
    await agent.ask("Go.")
    assert [each.text for each in agent.messages.filter("tool")] == ["paid 3", "seen"]


@pytest.mark.parametrize("name", ["Files", "SerpAPI", "WebPage", "Wikipedia"])
def test_a_toolkit_offers_the_same_tools(name):
    expected = pickled.toolkits()[name]
    assert [each.schema for each in load(name).tools] == [each.schema for each in expected.tools]


def test_an_mcp_toolkit_loads_with_every_attribute():
    assert vars(load("MCP")).keys() == vars(pickled.toolkits()["MCP"]).keys()


def test_a_signal_cancels():
    signal = load("Signal")
    assert not signal.cancelled
    signal.cancel()
    assert signal.cancelled


@pytest.mark.parametrize("name", ["Chain", "SelfConsistency", "partial of react"])
async def test_a_flow_runs(name):
    agent = Agent(None, ScriptedModel(lambda messages: "4"))
    assert await agent.do_action(load(name), prompt="2 + 2?") == "4"


def test_a_tree_of_thought_keeps_its_settings():
    assert load("TreeOfThought") == pickled.flows_and_listeners()["TreeOfThought"]


@pytest.mark.parametrize("name", ["Forget", "Window"])
async def test_a_memory_listener_acts_as_a_new_one_does(name):
    async def last_request(listener):
        model = ScriptedModel(lambda messages: "Yes.")
        agent = Agent(None, model, listeners=[listener])
        for number in range(6):
            await agent.ask(f"Question {number}?")
        return [each.text for each in model.requests[-1].messages]

    sent = await last_request(load(name))
    assert sent == await last_request(pickled.flows_and_listeners()[name])
    assert "Question 0?" not in sent


def test_events_and_results_keep_their_fields():
    assert load("ActionStart").prompt.text == "Look."
    assert load("ActionEnd").result == "Done."
    assert load("ModelStart").model == "scripted"
    assert load("ModelEnd").message.text == "Done."
    assert load("ToolStart").call == pickled.LOOK
    assert load("ToolEnd").result == "seen"
    assert load("Token").text == "Hi"
    assert load("Note").data == {"n": 1}
    assert load("ToolContext").agent.messages[-1].text == "Done."
    assert load("Vote").counts == {"4": 2, "5": 1}
    assert load("Search").best.state == "b"
