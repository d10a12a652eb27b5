"""The page follows the ids in a flow's note, and shows each attempt's files."""

from dataclasses import dataclass
from functools import partial

import pytest

from espy import Agent, ProviderError, function_completion
from espy.flows import BestOfN, Cascade, Refine, SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel
from espy.workspace import Workspace
from tests.browser import browser  # noqa: F401  `tab` needs this fixture.
from tests.observe import flowing
from tests.observe.test_page import ATTACK, SELECTED, choose, expect, pytestmark, show, tab  # noqa: F401
from tests.state.helpers import call
from tests.workspace.helpers import fill, unconfined

# ruff: noqa: F811

IS_WHOLE = """element => {
    const box = element.getBoundingClientRect();
    const frame = element.closest('.label, #details').getBoundingClientRect();
    return box.width > 0 && box.left >= frame.left - 1 && box.right <= frame.right + 1;
}"""


async def searching(trace, states, start=""):
    async def evaluate(fork, state):
        await fork.ask(f"How good is {state}?")
        return 1 + states.index(state)

    flow = TreeOfThought(lambda fork, state: states, evaluate, depth=1)
    await flowing.run_flow(flowing.agent_saying(trace, lambda _: "Fine."), flow, start)


@pytest.mark.parametrize("states", [["(2 + 4) * 4", "2 + (4 * 4)"], [((1, 2), 3), (1, (2, 3))]])
def test_states_that_look_alike_each_show_their_own_prompt(show, states):
    tab = show(partial(searching, states=states))
    for place, state in enumerate(states):
        tab.locator(".node").nth(place + 1).click()
        expect(tab.locator(".calls .message .text").first).to_have_text(f"How good is {state}?")


def test_a_sampled_action_named_score_has_its_links(show):
    async def score(agent):
        return await agent.ask("Rate it.")

    tab = show(
        lambda trace: flowing.run_flow(
            flowing.agent_saying(trace, ["1", "2"]), BestOfN(2, lambda _, x: int(x), score)
        )
    )
    tab.get_by_role("button", name="#2").click()
    expect(tab.locator(SELECTED)).to_contain_text("adopted")


@dataclass
class Ticket:
    category: str
    priority: str


def test_each_answer_of_a_vote_has_a_label_of_its_own(show):
    pairs = [(kind, level) for kind in ("billing", "delivery") for level in ("high", "low")]
    replies = [f'{{"category": "{kind}", "priority": "{level}"}}' for kind, level in [*pairs, *pairs[:3]]]
    flow = SelfConsistency(7, function_completion)
    tab = show(
        lambda trace: flowing.run_flow(flowing.agent_saying(trace, replies), flow, Ticket, prompt="Sort.")
    )
    labels = tab.locator(".vote .answer").all_text_contents()
    assert all(kind in label and level in label for label, (kind, level) in zip(labels, pairs, strict=True))


@pytest.mark.parametrize(
    ("run", "query", "is_found"),
    [
        (flowing.long_vote, "error", False),
        (flowing.long_vote, "abstained", False),
        (flowing.refine, "rejected", True),
        (flowing.best_of, "1,234", True),
        (flowing.search, "15,003", True),
        (flowing.search, "parent", False),
    ],
)
def test_a_search_of_the_page_finds_what_is_shown_and_nothing_else(show, run, query, is_found):
    tab = show(run)
    tab.fill("#search", query)
    expect(tab.locator("#found")).to_contain_text("match")
    assert (tab.locator("#found").text_content() != "0 matches") == is_found


def test_a_state_that_is_a_list_of_steps_shows_the_step_that_it_adds(show):
    goal = "Goal: move the tower from the left peg to the right one"
    tab = show(partial(searching, states=[[goal, "left to middle"], [goal, "left to right"]], start=[goal]))
    assert tab.locator(".node span").all_text_contents()[1:] == ["left to middle", "left to right"]


@pytest.mark.parametrize("width", [1280, 400])
def test_the_winner_of_nested_flows_shows_its_answer_and_its_badge(show, width):
    answer = f"{flowing.PREAMBLE}It is 42."
    flow = BestOfN(2, lambda _, text: 1234.5, Refine(lambda _, text: None))
    tab = show(
        lambda trace: flowing.run_flow(flowing.agent_saying(trace, lambda _: answer), flow, prompt="Well?")
    )
    tab.set_viewport_size({"width": width, "height": 800})
    expect(tab.locator("#details .fields").first).to_contain_text(answer)
    row = tab.locator(".row.sample", has=tab.locator(".badge.winner")).first
    for part in (
        row.locator(".badge.winner"),
        row.locator(".preview"),
        tab.locator(".samples .badge.winner"),
    ):
        assert part.evaluate(IS_WHOLE)


def test_a_cascade_whose_last_model_fails_shows_its_steps(show):
    async def run(trace):
        models = [
            ScriptedModel(["Unsure."], name="small"),
            ScriptedModel([ProviderError("Down.")], name="large"),
        ]
        with pytest.raises(ProviderError):
            await flowing.run_flow(
                flowing.agent_saying(trace, []), Cascade(models, lambda *_: False), prompt="Well?"
            )

    expect(show(run).locator(".tries h4 .badge")).to_have_text(["rejected", "failed"])


@pytest.mark.parametrize("name", ["best", "refine"])
def test_each_attempt_shows_its_patch_and_the_output_of_its_check(show, tmp_path, name):
    project = Workspace(fill(tmp_path / "repo", {"a": "old\n"}), store=tmp_path / "store", sandbox=unconfined)
    replies = [
        each for text in (ATTACK, "good") for each in (call("write_file", path="a", content=text), "Done.")
    ]

    async def fails(fork, reply):
        return "Again." if (await project.run(fork, "echo > checked; cat a; grep -q good a")).status else None

    async def passes(fork, reply):
        return await fails(fork, reply) is None

    async def run(trace):
        agent = Agent(None, ScriptedModel(replies), tools=[project], listeners=[trace])
        agent.around(name, BestOfN(2, passes, enough=1) if name == "best" else Refine(fails))
        await agent.ask("Fix it.", name)

    tab = show(run)
    expect(tab.locator(".attempt .patch .added")).to_have_text([f"+{ATTACK}", "+good"])
    expect(tab.locator(".attempt summary .badge")).to_have_text(["status 1", "passed"])
    expect(tab.locator(".attempt details[open] > div.code:not(.patch)")).to_have_text("good")
