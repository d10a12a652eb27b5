"""What `TreeOfThought` asks when it is given no `propose` or `evaluate`.

A state is text: the question, then one line for each step, and a last line that starts with `Answer:`.
"""

from __future__ import annotations

from typing import Any, Literal

import attrs

from espy import Agent, function_completion
from espy.flows.search import Node

_SCORES = {"right": 1.0, "unsure": 0.5, "wrong": 0.0}


@attrs.frozen
class Proposals:
    options: list[str]


@attrs.frozen
class Judgement:
    check: str
    verdict: Literal["right", "unsure", "wrong"]


async def propose(fork: Agent, node: Node[Any], *, breadth: int, depth: int) -> list[str]:
    """Up to `breadth` next steps; at the last level, final answers."""
    if node.depth + 1 < depth:
        label = f"Step {node.depth + 1}"
        task = (
            f"Give up to {breadth} different options for the next step towards the answer. "
            "Each option is one short sentence that works something out and states its result."
        )
    else:
        label, task = "Answer", "Give the final answer in one short sentence, as the only option."
    reply = await fork.do_action(function_completion, Proposals, prompt=f"{node.state}\n\n{task}")
    lines = dict.fromkeys(" ".join(option.split()) for option in reply.options if option.strip())
    return [f"{node.state}\n{label}: {line}" for line in lines][:breadth]


async def evaluate(fork: Agent, state: Any, *, root: Any) -> float:
    """1 if the model finds the work so far right, 0 if wrong, and 0.5 if it cannot tell."""
    work = str(state) if str(state).startswith(str(root)) else f"{root}\n{state}"
    task = "Check the work above in one sentence. Then say whether it is right and leads to the answer."
    reply = await fork.do_action(function_completion, Judgement, prompt=f"{work}\n\n{task}")
    return _SCORES[reply.verdict]
