"""Flows, sub-agents, journals, batches and stores work on a workspace, though none of them names it."""

import itertools
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from espy import Agent, ProviderError, journal
from espy.batch import run_batch
from espy.conversations import Conversations
from espy.flows import BestOfN, Cascade, Refine, SelfConsistency
from espy.testing import ScriptedModel
from espy.workspace import Workspace
from tests.flows.test_examples import output  # noqa: F401
from tests.state.helpers import call
from tests.workspace.helpers import agent_of, fill, needs_sandbox

SAMPLE = Path(__file__).parents[1] / "samples/workspaces-v1.tar"


def appending(*words):
    """A model that adds the next of these words to a file, and then says it."""
    words = iter(words)

    def reply(messages):
        if messages[-1].role == "tool":
            return messages[-2].tool_calls[0].args["command"].split()[1]
        return call("run_command", command=f"echo {next(words)} >> notes")

    return ScriptedModel(reply)


@pytest.mark.parametrize("name", ["best", "vote", "cascade", "refine"])
async def test_a_flow_keeps_the_files_of_the_attempt_that_it_adopts(project, name):
    async def passes(fork, reply):
        return (await project.run(fork, "echo checked >> notes; grep good notes")).status == 0

    async def feedback(fork, reply):
        return None if await passes(fork, reply) else "Again."

    agent = Agent(None, appending("bad", "good", "good"), tools=[project])
    flows = {
        "best": BestOfN(3, passes),
        "vote": SelfConsistency(3),
        "cascade": Cascade([agent.model] * 3, passes),
        "refine": Refine(feedback),
    }
    agent.around(name, flows[name])
    assert await agent.ask("Go.", name) == "good"
    assert await project.read(agent, "notes") == ("bad\ngood\n" if name == "refine" else "good\n")


async def test_sub_agents_work_on_their_callers_files_and_a_failed_one_leaves_none(project):
    helper = Agent(None, appending("one", "two"), name="helper", tools=[project])
    failing = agent_of(project, call("run_command", command="rm notes"), ProviderError("Down.", status=400))
    calls = [call(name, prompt="Go.") for name in ("helper", "agent", "helper")]
    agent = agent_of([helper.as_tool(), failing.as_tool()], calls, "Done.")
    await agent.ask("Go.")
    assert await project.read(agent, "notes") == "one\ntwo\n"


async def test_a_journal_replays_commands_and_an_apply_whatever_the_folder_has_become(
    project, root, tmp_path
):
    async def work(agent):
        await agent.ask("Go.")
        await project.write(agent, "own", "own")
        result = await project.run(agent, "date +%N | tee time")
        return result, await project.diff(agent), await project.apply(agent)

    with journal(tmp_path / "journal"):
        first = await Agent(None, appending("word"), tools=[project]).do_action(work)
    (root / "notes").unlink()
    with journal(tmp_path / "journal", live=False):
        assert await agent_of(project).do_action(work) == first
    assert first[2] == ["notes", "own", "time"] and not (root / "notes").exists()


async def test_each_item_of_a_batch_has_its_own_files(project, tmp_path):
    async def work(agent, item):
        return (await project.run(agent, f"echo {item} >> notes; cat notes")).output

    await run_batch(work, range(6), tmp_path / "out.jsonl", agent=agent_of(project), progress=False)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert sorted(row["result"] for row in rows) == [f"{item}\n" for item in range(6)]


async def test_each_stored_conversation_keeps_its_own_files(project, tmp_path):
    template = Agent(None, appending(*map(str, range(4))), tools=[project])
    for user in ("ada", "bob", "ada", "bob"):
        async with Conversations(tmp_path / "chats.db").open(user, template) as chat:
            await chat.ask("Go.")
    assert await project.read(chat, "notes") == "1\n3\n"


async def test_two_workspaces_on_one_agent_do_not_mix(project, tmp_path, store):
    other = Workspace(fill(tmp_path / "other", {"app.py": "other"}), store=store)
    agent = agent_of(project)
    await project.write(agent, "app.py", "changed")
    assert (await other.read(agent, "app.py"), await other.diff(agent)) == ("other", "")


async def test_a_version_1_store_opens_whole(tmp_path):
    with tarfile.open(SAMPLE) as sample:
        sample.extractall(tmp_path, filter="data")
    root = shutil.move(tmp_path / "folder", tmp_path / "moved")
    project = Workspace(root, store=tmp_path / "store", sandbox=None)
    agent = agent_of(project, state={f"espy.workspace:{root}": (tmp_path / "snapshot").read_text()})
    assert (
        await project.run(agent, "cat build/out; ls -d empty; stat -c %a a")
    ).output == "out\nempty\n600\n"
    assert await project.apply(agent) == ["a", "b"] and (root / "a").read_text() == "new\n"


FIXES = [
    ('".".join(word[0]', '"".join(word[0] + "."'),
    ("word[0]", "word[0].upper()"),
    ('split(" ")', "split()"),
]


def editing(attempts):
    """Each attempt makes the edits with these numbers."""
    attempts = itertools.cycle(attempts)

    def reply(messages):
        if messages[-1].role == "tool":
            return "Done."
        return [call("edit_file", path="names.py", old=FIXES[n][0], new=FIXES[n][1]) for n in next(attempts)]

    return reply


@needs_sandbox
@pytest.mark.parametrize(
    ("name", "attempts", "start"),
    [
        ("best_fix.py", [[0], [1], [0, 1, 2]], "The tests pass.\n"),
        ("refine_code.py", [[0, 1], [2]], "tests: FAILED (errors=1)\ntests: OK\n"),
        (
            "search_fixes.py",
            [[0], [0], [1], [1], [2], [2]],
            "Tests that pass, step by step: [1.0, 2.0, 3.0]\n",
        ),
    ],
)
def test_the_example_ends_with_the_fix(output, name, attempts, start):  # noqa: F811
    printed = output(name, editing(attempts))
    assert (
        printed.startswith(start)
        and '+    return "".join(word[0].upper() + "." for word in name.split())' in printed
    )
