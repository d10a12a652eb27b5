import json
import math
from decimal import Decimal
from fractions import Fraction

import anyio
import pytest

from espy import (
    ActionStart,
    Agent,
    AuthError,
    Budget,
    BudgetError,
    Paused,
    ProviderError,
    ToolCall,
    ToolStart,
    tool,
)
from espy.flows import TreeOfThought, fan_out
from espy.testing import ScriptedModel
from tests.flows.helpers import Gate, notes_of

every_strategy = pytest.mark.parametrize("strategy", ["beam", "dfs", "mcts"])


def echoing(**options):
    return Agent(None, ScriptedModel(lambda messages: messages[-1].text), **options)


async def digits(fork, state):
    await fork.ask(f"propose {state}")
    return [state + digit for digit in "012"]


async def digit_sum(fork, state):
    return sum(map(int, await fork.ask(state)))


async def search(propose=digits, evaluate=digit_sum, root="", agent=None, **options):
    return await (agent or echoing()).do_action(TreeOfThought(propose, evaluate, **options), root)


def states(nodes):
    return [node.state for node in nodes]


async def test_beam_keeps_the_best_of_each_level_and_ties_keep_proposal_order():
    found = await search(breadth=2, depth=2)

    assert (states(found.frontier), found.stopped) == (["22", "21"], None)
    assert (states(found.best.path), found.best.score, found.best.depth) == (["", "2", "22"], 4, 2)
    assert [(node.state, node.pruned) for node in found.root.children] == [
        ("0", True),
        ("1", False),
        ("2", False),
    ]
    assert all(child.parent is node for node in found.root.walk() for child in node.children)


async def test_a_whole_level_runs_at_once():
    proposing, scoring = [Gate(1), Gate(3)], [None, Gate(3), Gate(9)]

    async def propose(fork, state):
        await proposing[len(state)].wait()
        return [state + digit for digit in "012"]

    async def evaluate(fork, state):
        await scoring[len(state)].wait()
        return 0

    assert (await search(propose, evaluate, depth=2)).best.state == "00"


@every_strategy
async def test_each_branch_sees_the_conversation_and_leaves_it_alone(strategy):
    agent = echoing()
    agent.messages.push("Context.")
    assert (await search(agent=agent, strategy=strategy)).best.state == "222"
    assert [message.text for message in agent.messages] == ["Context."]
    assert {(r.messages[0].text, len(r.messages)) for r in agent.model.requests} == {("Context.", 2)}


async def test_dfs_goes_best_first_and_backs_up():
    expanded = []

    def propose(fork, state):
        expanded.append(state)
        return [state + digit for digit in "012"]

    found = await search(propose, strategy="dfs", breadth=2, solved=lambda state: state == "120")
    assert expanded == ["", "2", "22", "21", "1", "12"]
    assert (found.best.state, found.stopped) == ("120", "solved")


@pytest.mark.parametrize(("strategy", "best"), [("beam", "222"), ("mcts", "000")])
async def test_mcts_finds_what_a_misleading_score_hides_from_a_narrow_beam(strategy, best):
    def evaluate(fork, state):
        return 100 if state == "000" else sum(map(int, state))

    assert (await search(evaluate=evaluate, strategy=strategy, breadth=1)).best.state == best


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
async def test_mcts_spends_its_rollouts_where_they_pay_on_any_scale(scale):
    def evaluate(fork, state):
        return scale * (len(state) == 6 and state[0] == "1")

    found = await search(evaluate=evaluate, strategy="mcts", depth=6, breadth=3, rollouts=30)
    sizes = [len(list(child.walk())) for child in found.root.children]
    assert sizes[1] > sizes[0] + sizes[2]
    assert sum(bool(node.children) for node in found.root.walk() if node.depth == 5) <= 30


async def test_mcts_ends_once_the_tree_is_whole():
    found = await search(strategy="mcts", rollouts=10**9)
    assert len(list(found.root.walk())) == 1 + 3 + 9 + 27


@every_strategy
async def test_a_solution_ends_the_search_and_its_rivals_are_not_scored(strategy):
    async def solved(state):
        return state in ("20", "21")

    found = await search(strategy=strategy, solved=solved, depth=9)
    assert (states(found.frontier), found.best.score, found.stopped) == (["21", "20"], 3, "solved")
    assert found.best.parent.children[2].score is None


async def test_a_solved_root_costs_nothing():
    agent = echoing()
    found = await search(agent=agent, solved=lambda state: True)
    assert (found.best, found.stopped, agent.usage.requests) == (found.root, "solved", 0)


@every_strategy
@pytest.mark.parametrize("key", [sorted, lambda state: "".join(sorted(state))])
async def test_equal_keys_are_scored_once(strategy, key):
    scored = []
    await search(
        evaluate=lambda fork, s: scored.append("".join(sorted(s))) or 0, key=key, strategy=strategy, depth=2
    )
    assert sorted(scored) == ["0", "00", "01", "02", "1", "11", "12", "2", "22"]


async def test_a_state_that_comes_back_at_a_later_level_keeps_its_score():
    scored = []
    found = await search(lambda f, n: [n, n, n - 1], lambda f, n: scored.append(n) or n, root=9, breadth=1)
    assert (states(found.best.path), scored) == ([9, 9, 9, 9], [9, 8])


@every_strategy
@pytest.mark.parametrize("root", [(), None, 0, []])
async def test_any_value_can_be_the_root(strategy, root):
    found = await search(
        lambda fork, state: iter([[state]]), lambda fork, state: 1, root, depth=1, strategy=strategy
    )
    assert found.best.state == [root]


@every_strategy
async def test_an_empty_proposal_is_a_dead_end(strategy):
    tree = {"": ["9", "1"], "1": ["11"]}
    found = await search(lambda fork, state: tree.get(state, []), strategy=strategy)
    assert (states(found.frontier), found.stopped) == (["11"], "exhausted")

    found = await search(lambda fork, state: [], strategy=strategy)
    assert (found.best, found.best.score, found.stopped) == (found.root, None, "exhausted")


@every_strategy
async def test_minus_infinity_rules_a_state_out(strategy):
    agent = echoing()
    notes = notes_of(agent)
    scores = {"0": math.inf, "1": -math.inf}
    found = await search(evaluate=lambda f, s: scores.get(s[-1], 1), agent=agent, strategy=strategy)
    assert found.best.state == "000"
    assert all(n.pruned and not n.children for n in found.root.walk() if n.state.endswith("1"))
    assert json.loads(json.dumps(notes[0][1], allow_nan=False))["nodes"][1]["score"] is None
    assert {node.get("infinite") for node in notes[0][1]["nodes"]} == {"inf", "-inf", None}


@pytest.mark.parametrize("score", [True, 1, Decimal(1), Fraction(1)])
async def test_any_number_is_a_score(score):
    assert (await search(evaluate=lambda fork, state: score, depth=1)).best.score == 1.0


@pytest.mark.parametrize(("score", "error"), [("7", TypeError), (None, TypeError), (math.nan, ValueError)])
async def test_a_score_that_is_no_number_is_an_error_that_names_the_state(score, error):
    with pytest.raises(error, match=r"evaluate.*'0'"):
        await search(evaluate=lambda fork, state: score)


@pytest.mark.parametrize("proposal", ["one state", None, 7, {"a": 1}])
async def test_a_proposal_that_is_no_list_is_an_error(proposal):
    with pytest.raises(TypeError, match="propose must return a list"):
        await search(lambda fork, state: proposal)


@pytest.mark.parametrize("setting", ["key", "solved"])
async def test_an_error_in_key_or_solved_ends_the_search(setting):
    with pytest.raises(ValueError, match="invalid literal"):
        await search(**{setting: lambda state: int(f"x{state}")})


def failing_on(*prompts, error=ProviderError):
    return Agent(None, ScriptedModel(lambda m: error("down") if m[-1].text in prompts else m[-1].text))


@every_strategy
async def test_failed_branches_are_recorded_and_the_rest_go_on(strategy):
    with pytest.warns(UserWarning, match="2 of the search's branches failed"):
        found = await search(agent=failing_on("2", "propose 1"), strategy=strategy, depth=2)
    assert (found.best.state, found.stopped) == ("02", None)
    assert [(node.score, bool(node.error)) for node in found.root.children] == [
        (0, False),
        (1, True),
        (None, True),
    ]


@every_strategy
async def test_when_a_whole_level_fails_the_one_before_is_returned(strategy):
    with pytest.warns(UserWarning, match="3 of"):
        found = await search(agent=failing_on("propose 0", "propose 1", "propose 2"), strategy=strategy)
    assert (found.best.state, found.stopped) == ("2", "errors")


@every_strategy
@pytest.mark.parametrize("prompts", [["propose "], ["0", "1", "2"]])
async def test_with_no_level_to_return_the_error_is_raised(strategy, prompts):
    agent = failing_on(*prompts)
    notes = notes_of(agent)
    with pytest.raises(ProviderError, match="down"):
        await search(agent=agent, strategy=strategy)
    assert notes[0][1]["best"] is None


@every_strategy
async def test_a_bad_key_ends_the_search(strategy):
    with pytest.raises(AuthError):
        await search(agent=failing_on("1", error=AuthError), strategy=strategy)


@pytest.mark.parametrize("requests", range(20))
async def test_when_the_budget_runs_out_beam_returns_its_last_complete_level(requests):
    agent = echoing(budget=Budget(requests=requests))
    if requests < 4:
        with pytest.raises(BudgetError):
            await search(agent=agent, breadth=2)
    else:
        found = await search(agent=agent, breadth=2)
        assert (states(found.frontier), found.stopped) == (
            ["2", "1"] if requests < 12 else ["22", "21"],
            "budget",
        )
    assert agent.usage.requests == requests


@pytest.mark.parametrize(("strategy", "best"), [("dfs", "22"), ("mcts", "2")])
async def test_the_other_strategies_stop_at_the_budget_too(strategy, best):
    found = await search(agent=echoing(budget=Budget(requests=10)), strategy=strategy)
    assert (found.best.state, found.stopped) == (best, "budget")


async def test_a_solution_is_kept_though_no_budget_is_left_to_score_it():
    found = await search(agent=echoing(budget=Budget(requests=1)), solved=lambda state: state == "1")
    assert (found.best.state, found.best.score, found.stopped) == ("1", None, "solved")


async def test_a_typed_reply_that_the_budget_cut_off_is_no_failure():
    async def propose(fork, state):
        return [state + str(await fork.ask("?", output=int))]

    model = ScriptedModel(lambda messages: '{"value": 1' + " " * 400 + "}")
    found = await search(propose, lambda f, s: 1, agent=Agent(None, model, budget=Budget(tokens=300)))
    assert (found.best.state, found.stopped, len(model.requests)) == ("11", "budget", 3)


@every_strategy
async def test_a_tool_with_side_effects_is_refused(strategy):
    with pytest.raises(ValueError, match="repeatable"):
        await search(agent=echoing(tools=[tool(name="pay")(lambda: "paid")]), strategy=strategy)


@every_strategy
async def test_a_pause_is_never_absorbed(strategy):
    look = tool(name="look", repeatable=True)(lambda: "seen")
    agent = Agent(None, ScriptedModel(lambda messages: ToolCall(id="c1", name="look", args={})), tools=[look])
    agent.on(ToolStart, lambda event: event.pause())
    with pytest.raises(Paused):
        await search(agent=agent, strategy=strategy)


@every_strategy
async def test_one_flow_serves_many_searches_at_once(strategy):
    flow = TreeOfThought(digits, digit_sum, depth=2, strategy=strategy)
    assert [found.best.state for found in await fan_out(echoing(), flow, ["7", "8", "7"])] == [
        "722",
        "822",
        "722",
    ]


@every_strategy
@pytest.mark.parametrize("anyio_backend", ["asyncio", pytest.param("trio", marks=pytest.mark.soak)])
async def test_a_very_deep_tree_needs_no_recursion(strategy):
    found = await search(lambda fork, n: [n + 1], lambda fork, n: n, root=0, depth=1100, strategy=strategy)
    assert len(found.best.path) == len(str(found).splitlines()) == 1101
    assert "1100" in repr(found)


async def test_a_search_prints_as_a_tree():
    def propose(fork, state):
        return [f"{state}\nleft", f"{state}\nright\n\x1b[2J", f"{state}\n{'long ' * 50}"][
            : 3 if state == "Go" else 1
        ]

    def evaluate(fork, state):
        if "long" in state:
            raise ProviderError("down")
        return state.count("left") / 2

    with pytest.warns(UserWarning, match="1 of"):
        found = await search(
            propose, evaluate, "Go", breadth=1, solved=lambda state: state.count("left") == 2
        )
    assert str(found).splitlines() == [
        "Go",
        "├─ * left  [0.5]",
        "│  └─ * left  [1]",
        "├─ right ?[2J  [0, pruned]",
        f"└─ {'long ' * 19}long…  [ProviderError: down]",
        "stopped: solved",
    ]


async def test_traces_get_readable_names_and_the_whole_tree():
    agent, names = failing_on("1"), []
    notes = notes_of(agent)
    agent.on(ActionStart, lambda event: names.append((event.name, event.args)))
    with pytest.warns(UserWarning, match="1 of"):
        await search(agent=agent, depth=1, breadth=1)

    assert {("TreeOfThought", ""), ("propose", ""), ("evaluate", "2")} <= set(names)
    nodes = [
        {"id": 0, "parent": None, "state": "", "score": None, "pruned": False, "error": None},
        {"id": 1, "parent": 0, "state": "0", "score": 0.0, "pruned": True, "error": None},
        {"id": 2, "parent": 0, "state": "1", "score": None, "pruned": False, "error": "ProviderError: down"},
        {"id": 3, "parent": 0, "state": "2", "score": 2.0, "pruned": False, "error": None},
    ]
    assert notes == [("search", {"strategy": "beam", "stopped": None, "best": 3, "nodes": nodes})]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"breadth": 0}, ValueError),
        ({"depth": 0}, ValueError),
        ({"rollouts": 1.5}, TypeError),
        ({"strategy": "bfs"}, ValueError),
        ({"propose": "List the next steps."}, TypeError),
        ({"solved": True}, TypeError),
        ({"finished": "Answer:"}, TypeError),
        ({"seed": "1"}, TypeError),
    ],
)
def test_a_wrong_setting_is_named_where_it_is_written(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        TreeOfThought(**settings)


with_adaptive = pytest.mark.parametrize("strategy", ["beam", "dfs", "mcts", "adaptive"])


def ends_in_zero(state):
    return state.endswith("0")


@with_adaptive
@pytest.mark.parametrize("others", [0.1, 2])
async def test_the_best_finished_state_wins_at_any_depth_and_is_not_extended(strategy, others):
    def evaluate(fork, state):
        return 1 / len(state) if ends_in_zero(state) else others

    agent = echoing()
    notes = notes_of(agent)
    found = await search(evaluate=evaluate, agent=agent, finished=ends_in_zero, strategy=strategy)

    assert (found.best.state, found.best.finished, found.stopped) == ("0", True, None)
    assert all(node.finished and not node.children and not node.pruned for node in found.frontier)
    assert "* 0  [1, finished]" in str(found)
    assert notes[0][1]["nodes"][1]["finished"] is True


@with_adaptive
async def test_a_finished_state_leaves_its_place_to_one_that_can_go_on(strategy):
    tree = {"": ["a0", "b"], "b": ["b0"]}
    scores = {"a0": 0.5, "b": 0.1, "b0": 0.9}

    async def finished(state):
        return ends_in_zero(state)

    found = await search(
        lambda f, s: tree[s], lambda f, s: scores[s], finished=finished, breadth=1, strategy=strategy
    )
    assert (found.best.state, found.stopped) == ("b0", None)


@with_adaptive
async def test_a_finished_state_that_is_ruled_out_does_not_win(strategy):
    found = await search(
        evaluate=lambda fork, state: -math.inf if ends_in_zero(state) else 1,
        finished=ends_in_zero,
        strategy=strategy,
    )
    assert (found.best.score, found.best.finished) == (1, False)


@with_adaptive
async def test_a_finished_root_costs_nothing(strategy):
    agent = echoing()
    found = await search(root="0", agent=agent, finished=ends_in_zero, strategy=strategy)
    assert (found.best, found.best.finished, agent.usage.requests) == (found.root, True, 0)


async def test_a_finished_state_stands_though_the_budget_leaves_its_level_incomplete():
    found = await search(agent=echoing(budget=Budget(requests=2)), finished=ends_in_zero)
    assert (found.best.state, found.stopped) == ("0", "budget")


async def test_the_branches_of_a_very_wide_level_all_run_at_once_and_keep_their_order():
    waiting = []
    all_began = anyio.Event()

    async def wait_for_the_rest(fork, state):
        waiting.append(state)
        if len(waiting) == 301:
            all_began.set()
        await all_began.wait()
        return state

    found = await search(lambda fork, state: range(301), wait_for_the_rest, root=-1, depth=1)
    assert waiting == list(range(301))
    assert [node.score for node in found.root.children] == list(range(301))


async def test_a_fatal_error_in_a_very_wide_level_starts_no_more_branches():
    began = []

    async def fail(fork, state):
        began.append(state)
        raise KeyError(state)

    with pytest.raises(KeyError):
        await search(lambda fork, state: range(1000), fail, root=-1, depth=1)
    assert len(began) < 100
