"""`ToolSearch`: many tools, of which a model is offered only those that it has looked for."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from espy import Agent, Tool, Toolbox, ToolContext, tool
from espy.toolkits.limits import shorten
from espy.toolkits.ranking import Entry, Ranking

_KEY = "espy.tools"  # In the state: the names of the tools that were found, the latest search's first.


class ToolSearch:
    """A toolkit that offers only `find_tools(query)` at first, and then also the tools that it has found.

    A search ranks the tools by the words of their names, descriptions and arguments, with no model call.
    What was found is kept in the conversation's state. Each tool keeps its own options, such as `approval`.

    Args:
        tools: Tools, plain functions and toolkits.
        k: How many tools one search finds. A request offers at most twice as many, `find_tools` included,
            so the oldest finds make room. A tool whose call is pending always stays.
    """

    def __init__(self, tools: Any, k: int = 5) -> None:
        if type(k) is not int or k < 1:
            raise ValueError(f"k must be a whole number, at least 1; not {k!r:.60}.")
        self._k = k
        self._all = list(Toolbox(tools))
        finder = tool(self._find, name="find_tools", repeatable=True)
        self.tools: list[Tool[..., Any]] = [finder, *map(_hidden_until_found, self._all)]

    @functools.cached_property
    def _ranking(self) -> Ranking:
        entries = [
            Entry(name=each.name, description=each.description, details=" ".join(each.args))
            for each in self._all
        ]
        return Ranking(entries)

    async def _find(self, ctx: ToolContext, query: str) -> str:
        """Search for more tools. Many exist that you have not been shown. You can call those that it finds.

        Args:
            query: What you want to do, in a few words, or a tool's name.
        """
        agent = ctx.agent
        scores = self._ranking.scores(query)
        named = [each for each in self._all if each.name == query.strip()]
        ranked = named + [self._all[at] for at in sorted(scores, key=lambda at: (-scores[at], at))]
        usable = [each for each in dict.fromkeys(ranked) if each.enabled is None or each.enabled(agent)]
        found = usable[: self._k]
        if not found:
            return "No tool fits that. Try other words."
        names = {each.name for each in self._all}
        earlier = [name for name in agent.state.get(_KEY, ()) if name in names]
        others = [name for name in agent.state.get(_KEY, ()) if name not in names]  # Another agent's finds.
        in_use = _names_in_use(agent)
        needed = dict.fromkeys(
            [*(each.name for each in found), *(name for name in earlier if name in in_use)]
        )
        room = max(2 * self._k - 1, len(needed))
        agent.state[_KEY] = list(dict.fromkeys([*needed, *earlier]))[:room] + others
        lines = [f"- {each.name}: {shorten(each.description, 200)}" for each in found]
        return "\n".join(["You can now call these tools:", *lines])


def _names_in_use(agent: Agent) -> set[str]:
    """The tools that the latest reply has called, and those with a pending call."""
    latest = next((message.tool_calls for message in reversed(agent.messages) if message.tool_calls), ())
    return {call.name for call in (*latest, *agent.pending)}


def _hidden_until_found(original: Tool[..., Any]) -> Tool[..., Any]:
    hidden = copy.copy(original)
    hidden.enabled = functools.partial(_is_found, original.name, original.enabled)
    return hidden


def _is_found(name: str, own_rule: Callable[[Agent], object] | None, agent: Agent) -> object:
    return name in agent.state.get(_KEY, ()) and (own_rule is None or own_rule(agent))
