"""One model call: its events, the journal, retries, fallbacks and budgets."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from espy._engine import approval
from espy._engine.attempts import Attempt, delay_after, usage_of
from espy._engine.budget import DEFAULT_MAX_TOKENS, Need
from espy._engine.context import JOURNAL, Run, current
from espy._engine.events import ModelEnd, ModelStart, Token
from espy._engine.listeners import emit, grace, hearing
from espy._engine.toolbox import Toolbox, offer
from espy._tools.notation import Function
from espy._tools.output import Output
from espy._values.messages import Message
from espy._values.request import Model, Request, Schema
from espy._values.tokens import size_of
from espy.errors import BudgetError, IncompleteReplyError, ProviderError
from espy.providers.model import check_params

if TYPE_CHECKING:
    from espy._agent.agent import Agent


ADJUSTED = "request_adjusted"  # The server refused a field that the model will now leave out.


class CutByBudgetError(BudgetError, IncompleteReplyError):
    """The reply was cut off because a budget had lowered its `max_tokens`."""


class ModelCall(Run):
    """One call, streamed or not. Any task may advance it, so it keeps nothing in the task's context."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent, current())
        self.join_agent()
        self.model = agent.model
        self.replayed = False
        self.attempts: list[Attempt] = []
        self._journal = JOURNAL.get()

    async def items(
        self,
        request: Request,
        rewrite: Callable[[Request], Request] | None,
        hurry: Callable[[], None] | None = None,
    ) -> AsyncGenerator[str | Message, None]:
        """The pieces of text, if it streams, then the reply. `hurry` is given when a `Stream` reads it."""
        began, reply = time.perf_counter(), None
        try:
            request = await self._announce(request)
            request = rewrite(request) if rewrite else request
            on_token = [] if self.preparing else hearing(self, Token)
            streamed = hurry is not None or any(each.key is Token for each in on_token)
            async with aclosing(self._journaled(request, streamed, hurry)) as items:
                async for item in items:
                    if not isinstance(item, str):
                        reply = item
                    elif item:
                        if on_token:
                            await emit(self, on_token, Token(**self.ids(), text=item))
                        yield item
        except BaseException as error:
            await self._end(began, None, error)
            raise
        assert reply is not None
        await self._end(began, reply, None)
        yield reply

    async def _announce(self, request: Request) -> Request:
        if not (listeners := hearing(self, ModelStart)):
            return request
        event = ModelStart(
            **self.ids(),
            model=self.model.name,
            system=request.system,
            messages=request.messages,
            tools=list(request.tools),
            params=dict(request.params),
            output=request.output,
        )
        await emit(self, listeners, event)
        tools = tuple(getattr(each, "schema", each) for each in event.tools)
        return attrs.evolve(
            request,
            system=event.system,
            messages=tuple(event.messages),
            tools=tools,
            tool_choice=request.tool_choice if tools else None,
            params=event.params,
        )

    async def _end(self, began: float, reply: Message | None, error: BaseException | None) -> None:
        try:
            if listeners := hearing(self, ModelEnd):
                event = ModelEnd(
                    **self.ids(),
                    model=self.model.name,
                    message=reply,
                    error=error,
                    duration=time.perf_counter() - began,
                    usage=self.meter.total,
                    replayed=self.replayed,
                )
                with grace(error):
                    await emit(self, listeners, event)
        finally:
            self.ended = True

    def _journaled(
        self, request: Request, streamed: bool, hurry: Callable[[], None] | None
    ) -> AsyncGenerator[str | Message, None]:
        live = self._attempts(request, streamed, hurry)
        return live if self._journal is None else self._journal.model_call(self, request, live, streamed)

    async def _attempts(
        self, request: Request, streamed: bool, hurry: Callable[[], None] | None
    ) -> AsyncGenerator[str | Message, None]:
        """Try the model, then its fallbacks; but never again once text has gone out, or it would double."""
        models, failures, spoken, around = _with_fallbacks(self.model), 0, False, self.holds
        self.model = next(models)
        while True:
            sent, attempt = await self._reserve(request, hurry)
            reply = None
            try:
                if not streamed:
                    reply = await self.model.complete(sent)
                else:
                    self.holds = around + attempt.holds
                    async with aclosing(self.model.stream(sent)) as items:
                        async for item in items:
                            if not isinstance(item, str):
                                reply = item
                            elif item:
                                spoken = True
                                yield item
                if not isinstance(reply, Message):
                    raise IncompleteReplyError(
                        f"{self.model.name} ended without giving its reply as a Message."
                    )
                reply = _priced(reply, self.model)
            except BaseException as error:
                attempt.settle(getattr(error, "usage", None) if spoken else usage_of(error))
                self.holds = around
                if spoken or not isinstance(error, ProviderError):
                    raise
                if error.code == ADJUSTED:
                    continue
                failures += 1
                if (delay := delay_after(self.model, error, failures)) is not None:
                    await anyio.sleep(delay)
                elif (fallback := next(models, None)) is not None:
                    self.model, failures = fallback, 0
                else:
                    raise
            else:
                attempt.settle(reply.usage)
                self.holds = around
                break
        if reply.finish_reason == "length" and (reply.tool_calls or request.output):
            raise _cut_off(reply, lowered=attempt.output < _max_tokens(request, self.model))
        if streamed and not spoken:
            yield reply.text
        yield reply

    async def _reserve(self, request: Request, hurry: Callable[[], None] | None) -> tuple[Request, Attempt]:
        model = self.model
        capped = any(budget.tokens is not None or budget.usd is not None for budget in self.budgets)
        bound, estimate = size_of(request) if capped else (0, 0)
        need = Need(model.name, getattr(model, "price", None), bound, estimate, _max_tokens(request, model))
        self.attempts.append(attempt := Attempt(self, need))
        await attempt.reserve(model)
        if hurry is not None:
            for hold in attempt.holds:
                hold.budget._held_by_stream(hold, hurry)
        if capped:
            request = attrs.evolve(request, params={**request.params, "max_tokens": attempt.output})
        return request, attempt


def request_for(call: ModelCall, tools: Any, choice: Any, output: Any, params: dict[str, Any]) -> Request:
    """The request for the arguments of `complete` and `stream`, on the buffer as it is now."""
    if params:
        check_params(params)
    # A Function or a bare Schema is only ever filled in, so it is safe to offer anywhere.
    listed = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, Toolbox) else [tools]
    forms = [t if isinstance(t, Schema) else t.schema for t in listed if isinstance(t, Function | Schema)]
    runnable = (
        tools if isinstance(tools, Toolbox) else [t for t in listed if not isinstance(t, Function | Schema)]
    )
    offered = offer(Toolbox(runnable), toolless=call.toolless, speculative=call.speculative)
    schemas = (*(each.schema for each in offered), *forms)
    choice = getattr(choice, "name", choice)
    if choice not in (None, "auto", "none", "required", *(s.name for s in schemas)) and not call.toolless:
        raise ValueError(
            f"tool_choice is 'auto', 'none', 'required' or an offered tool's name, not {choice!r}."
        )
    messages = call.agent.messages
    if waiting := call.agent._waiting:  # Left unanswered, they would be sent as having perhaps run.
        approval.refuse(messages := messages.copy(), waiting)
    return Request(
        system=call.agent.system,
        messages=tuple(messages),
        tools=schemas,
        tool_choice=choice if schemas else None,
        output=output if isinstance(output, Schema | None) else Output.of(output).schema,
        params=params,
    )


def _max_tokens(request: Request, model: Model) -> int:
    own: Any = getattr(model, "params", None) or {}
    return int(request.params.get("max_tokens") or own.get("max_tokens") or DEFAULT_MAX_TOKENS)


def _with_fallbacks(model: Model) -> Iterator[Model]:
    yield model
    for fallback in getattr(model, "fallback", None) or ():
        yield from _with_fallbacks(fallback)


def _priced(reply: Message, model: Model) -> Message:
    """A user's own model may report tokens only."""
    usage, price = reply.usage, getattr(model, "price", None)
    if usage is None or (usage.requests and (usage._cost is not None or price is None)):
        return reply
    cost = price if usage._cost is None else usage._cost
    return attrs.evolve(reply, usage=attrs.evolve(usage, requests=usage.requests or 1, cost=cost))


def _cut_off(reply: Message, *, lowered: bool) -> IncompleteReplyError:
    what = "a tool call" if reply.tool_calls else "a typed value"
    if lowered:
        return CutByBudgetError(f"The budget ran out in the middle of {what}. Raise it.", usage=reply.usage)
    return IncompleteReplyError(
        f"max_tokens cut off {what}, so it was not kept. Raise it.", usage=reply.usage
    )
