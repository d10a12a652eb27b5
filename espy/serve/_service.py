"""The agents and triggers that a client may name, and the fork that its request runs on."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence

from starlette.requests import Request
from starlette.responses import Response

from espy import ActionEnd, ActionStart, Agent, Event, ModelEnd
from espy._agent.agent import fork_for_caller, listeners_of
from espy._agent.handoff import reachable_tools
from espy._engine.events import Trigger, is_espys
from espy._engine.listeners import triggers_of
from espy.serve._refusals import Refusal

DEFAULT_NAME = "espy"
DEFAULT_USER = "default"


class Service:
    """What is served, whatever the protocol. The arguments are `create_app`'s."""

    def __init__(
        self,
        agents: Agent | Mapping[str, Agent],
        triggers: Iterable[Trigger] = (),
        prepare: Callable[[Request, Agent], object] | None = None,
        user: Callable[[Request], object] | None = None,
    ) -> None:
        self.agents = _by_name(agents)
        self._prepare = prepare
        self._user = user
        listed = triggers_of(triggers if isinstance(triggers, str | int) else list(triggers))
        self._triggers = {_checked_name(str(trigger)): trigger for trigger in listed}
        offered = {word for name in self.agents for word in self.triggers_of(name)}
        for word in self._triggers.keys() - offered:
            raise ValueError(f"No served agent has a listener with the trigger {self._triggers[word]!r}.")

    def triggers_of(self, name: str) -> list[str]:
        """The listed triggers that this agent has a listener for. Any other would silently do nothing."""
        keys = {listener.key for listener in listeners_of(self.agents[name])}
        return [word for word, trigger in self._triggers.items() if trigger in keys]

    def models(self) -> list[str]:
        """Each agent's name, alone and with each one of its triggers."""
        models = []
        for name in self.agents:
            models += [name, *(f"{name}+{word}" for word in self.triggers_of(name))]
        return models

    def resolve(self, name: str, words: Sequence[str]) -> list[Trigger]:
        """The triggers that `words` stand for, or a `Refusal` if the agent or one of them is not served."""
        if name not in self.agents:
            raise _not_found(f"There is no model {name!r:.80}. The models are: {', '.join(self.models())}.")
        offered = self.triggers_of(name) if words else []
        for word in words:
            if word not in offered:
                known = ", ".join(offered) or "none"
                raise _not_found(f"{name} has no trigger {word!r:.80}. Its triggers are: {known}.")
        return [self._triggers[word] for word in dict.fromkeys(words)]

    def has_namesakes(self, name: str) -> bool:
        """Whether the served agents have different tools of this name."""
        tools = [
            each for agent in self.agents.values() for each in reachable_tools(agent) if each.name == name
        ]
        return any(each.__wrapped__ != tools[0].__wrapped__ for each in tools)

    async def user_of(self, request: Request) -> str:
        """The caller's id, or a `Refusal` if there is none."""
        if self._user is None:
            return DEFAULT_USER
        if "espy.user" not in request.scope:  # The application is asked once for each request.
            request.scope["espy.user"] = await outcome_of(self._user, request)
        user = request.scope["espy.user"]
        if user is None or user is False or user == "":
            raise Refusal(401, "You are not signed in.", code="not_signed_in")
        if isinstance(user, bool) or not isinstance(user, str | int):
            raise TypeError(f"user must give the caller's id as a str or an int, not {type(user).__name__}.")
        return str(user)

    async def fork(self, name: str, request: Request | None) -> Agent:
        """A fresh fork, which `prepare` has accepted. Over stdio there is no request and no `prepare`."""
        if request is not None:
            await self.user_of(request)
        # Forks made in one context get different seeds. A request's must not depend on the ones before it.
        fork = contextvars.copy_context().run(fork_for_caller, self.agents[name])
        if self._prepare is not None:
            assert request is not None
            result = await outcome_of(self._prepare, request, fork)
            if result is False or isinstance(result, Response | Exception):  # It was meant as a refusal.
                raise TypeError(f"prepare returned {result!r:.80}. To refuse, raise HTTPException.")
        return fork


async def outcome_of(function: Callable[..., object], *args: object) -> object:
    """Call one of the application's functions, which may be sync or async."""
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def has_guardrail(agent: Agent) -> bool:
    """Whether it has a listener that could replace the model's text. A client must not get round that."""
    listeners = [each for each in listeners_of(agent) if each.key in (ModelEnd, ActionEnd)]
    return any(not (each.passive or each.expired or is_espys(each.fn)) for each in listeners)


def reads_prompts(agent: Agent, triggers: Sequence[Trigger]) -> bool:
    """Whether it has a listener that may check a prompt or search for it. A steer would get round that."""
    listeners = [each for each in listeners_of(agent) if each.key in (None, Event, ActionStart, *triggers)]
    return any(not (each.passive or _is_built_in_flow(each.fn)) for each in listeners)


def _is_built_in_flow(listener: object) -> bool:
    return getattr(listener, "__module__", "").startswith("espy.flows.")


def _by_name(agents: Agent | Mapping[str, Agent]) -> dict[str, Agent]:
    if isinstance(agents, Agent):
        agents = {agents.name or DEFAULT_NAME: agents}
    if not isinstance(agents, Mapping) or not all(isinstance(each, Agent) for each in agents.values()):
        raise TypeError(f"Serve an Agent, or a mapping of names to agents; not {type(agents).__name__}.")
    if not agents:
        raise ValueError("There is no agent to serve.")
    return {_checked_name(name): agent for name, agent in agents.items()}


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not name or "+" in name:
        raise ValueError(
            f"A served name is text with no '+', which joins an agent to its triggers: {name!r}."
        )
    return name


def _not_found(message: str) -> Refusal:
    return Refusal(404, message, code="model_not_found", param="model")
