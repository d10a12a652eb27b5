"""`TreeOfThought()` with its own prompts."""

import itertools
import json
from collections import defaultdict

import pytest

from espy import Agent, Budget, ProviderError
from espy.flows import TreeOfThought
from espy.testing import ScriptedModel


def solver(*levels, **options):
    """Answers each prompt with its level's steps in turn, and finds the work wrong if it has a mistake.

    The last level's steps serve the deeper ones too.
    """
    asked = defaultdict(itertools.count)

    def reply(messages):
        if "Check the work" not in (prompt := messages[-1].text):
            steps = levels[min(prompt.count("\nStep "), len(levels) - 1)]
            return steps[next(asked[prompt]) % len(steps)]
        return json.dumps({"check": "Done.", "verdict": "wrong" if "mistake" in prompt else "right"})

    return Agent(None, ScriptedModel(reply), **options)


@pytest.mark.parametrize("call", [{"args": "Why {x}?"}, {"prompt": "Why {x}?"}], ids=["args", "prompt"])
async def test_a_question_gets_steps_and_then_an_answer(call):
    found = await solver(["a mistake", "sound"]).do_action(TreeOfThought(), **call)

    assert found.best.state == "Why {x}?\nStep 1: sound\nStep 2: sound\nAnswer: sound"
    assert (found.best.score, found.stopped) == (1, None)


async def test_the_default_search_makes_fifty_calls():
    agent = solver("abcde")
    await agent.do_action(TreeOfThought(), "Why?")
    assert agent.usage.requests == 50


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("Step 2. Add  them.", "Add them."),
        ("**Final Answer:** 7", "7"),
        ("Step 1: Count.\n\nStep 2: Add.\nAnswer: 7", "Add. 7"),
        ("Step 1: Count.", "Count."),
        ("Step 2.5 metres back.", "Step 2.5 metres back."),
    ],
)
async def test_a_reply_loses_its_labels_and_what_it_repeats(reply, kept):
    found = await solver(["Count."], [reply]).do_action(TreeOfThought(breadth=1, depth=2), "?")
    assert found.best.state == f"?\nStep 1: Count.\nAnswer: {kept}"


async def test_empty_replies_are_a_dead_end():
    found = await solver([" \n"]).do_action(TreeOfThought(), "Why?")
    assert (found.best, found.stopped) == (found.root, "exhausted")


async def test_a_failed_sample_leaves_the_others():
    agent = solver([ProviderError("down"), "sound"])
    with pytest.warns(UserWarning, match="1 of a step's samples failed"):
        found = await agent.do_action(TreeOfThought(breadth=2, depth=1), "Why?")
    assert found.best.state == "Why?\nAnswer: sound"


async def test_a_budget_that_ends_among_the_samples_leaves_the_level_before():
    agent = solver("abcde", budget=Budget(requests=13))
    found = await agent.do_action(TreeOfThought(), "Why?")
    assert (found.stopped, [node.depth for node in found.frontier]) == ("budget", [1] * 5)


@pytest.mark.parametrize("question", [(), None, " "])
async def test_a_missing_question_is_refused(question):
    with pytest.raises(ValueError, match="needs a question"):
        await solver(["sound"]).do_action(TreeOfThought(), question)
