"""What `TreeOfThought` asks when it is given no `propose` or `evaluate`.

A state is text: the question, then one line for each step, and a last line that starts with `Answer:`.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Literal

import attrs

from espy import Agent, BudgetError, function_completion, io_completion
from espy.flows.branches import is_survivable, run_all, warn_of
from espy.flows.search import Node

_SCORES = {"right": 1.0, "unsure": 0.5, "wrong": 0.0}
_LABEL = re.compile(r"^\**(?:step \d+|(?:final )?answer)\**[:.]\**(?!\d)", re.IGNORECASE)


@attrs.frozen
class Judgement:
    check: str
    verdict: Literal["right", "unsure", "wrong"]


async def propose(fork: Agent, node: Node[Any], *, breadth: int, depth: int) -> list[str]:
    """Sample next steps, or at the last level whole answers.

    Each is a plain reply of its own: asked for a list, a small model gives plans and works nothing out.
    """
    if node.depth + 1 < depth:
        label = f"Step {node.depth + 1}"
        prompt = (
            f"We are solving this one step at a time.\n\n{node.state}\n\n"
            f"Write {label} only, as one full sentence that shows its working and its result."
        )
    else:
        label = "Answer"
        doubt = "These steps may be incomplete or wrong. " if node.depth else ""
        prompt = f"{node.state}\n\n{doubt}Work it out briefly, step by step, and end with the final answer."
    count = max(breadth, 2) if node.parent is None else 2
    outcomes = await run_all(
        [partial(fork.fork().do_action, io_completion, prompt=prompt) for _ in range(count)],
        keep=is_survivable,
    )
    errors = [error for _, error in outcomes if error is not None]
    broke = next((error for error in errors if isinstance(error, BudgetError)), None)
    if broke:
        raise broke
    if len(errors) == count:
        raise errors[0]
    warn_of(errors, "a step's samples")
    lines = (_news(text, str(node.state)) for text, _ in outcomes if text)
    return [f"{node.state}\n{label}: {line}" for line in lines if line]


def _news(reply: str, state: str) -> str:
    """The new part of a reply, on one line.

    Labels are removed. So is any line that only repeats the state, unless it is the last line.
    """
    known = _unlabelled(state)
    lines = _unlabelled(reply)
    return " ".join([line for line in lines[:-1] if line not in known] + lines[-1:])


def _unlabelled(text: str) -> list[str]:
    lines = (_LABEL.sub("", " ".join(line.split())).strip() for line in text.splitlines())
    return [line for line in lines if line]


async def evaluate(fork: Agent, state: Any, *, root: Any) -> float:
    """1 if the model finds the work so far right, 0 if wrong, and 0.5 if it cannot tell."""
    work = str(state) if str(state).startswith(str(root)) else f"{root}\n{state}"
    task = "Check the work above in one sentence. Then say whether it is right and leads to the answer."
    reply = await fork.do_action(function_completion, Judgement, prompt=f"{work}\n\n{task}")
    return _SCORES[reply.verdict]
