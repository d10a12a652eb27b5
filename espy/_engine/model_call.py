"""One model call: its events, its wrappers, and its retries and fallbacks."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import Any

import attrs

from espy._engine import listeners, output_limit, overflow, steps
from espy._engine.attempts import Attempt, usage_of
from espy._engine.choices import chosen_model, chosen_params
from espy._engine.context import AgentView, current
from espy._engine.core import Core
from espy._engine.deltas import DeltaEvents
from espy._engine.events import ModelEnd, ModelName, ModelStart, Token
from espy._engine.interrupts import protected
from espy._engine.ledger import Hurry, Need
from espy._engine.listeners import emit, grace, hearing
from espy._engine.paused_reply import going_on, with_earlier_usage
from espy._engine.prefixes import place_of
from espy._engine.registry import Registration
from espy._engine.retries import Route, with_fallbacks
from espy._engine.seeds import seeded
from espy._engine.steps import ModelStep, Reply
from espy._engine.toolbox import Toolbox, offer, with_offer
from espy._tools.notation import Function
from espy._tools.output import Output
from espy._values.deltas import Delta
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import PAUSED, Model, Request, Schema
from espy._values.tokens import size_of
from espy._values.usage import Usage, completed
from espy.errors import ContextOverflowError, IncompleteReplyError, ProviderError
from espy.providers.identity import server_of
from espy.providers.model import check_params, takes_tools_with_output


@attrs.define
class WishedOutput:
    """An `output` that is asked for only where the model can still call tools under it.

    Attributes:
        sent: Whether the latest call asked for it.
    """

    schema: Schema
    sent: bool = False

    def schema_for(self, model: Model) -> Schema | None:
        is_taken = all(map(takes_tools_with_output, with_fallbacks(model)))
        self.sent = is_taken and not steps.version_1_requests()
        return self.schema if self.sent else None


class ModelCall(ModelStep):
    """One call, streamed or not. Any task may read a stream, so nothing is kept in the task's context."""

    def __init__(self, agent: AgentView, core: Core) -> None:
        super().__init__(agent, core, current())
        self.model = chosen_model(self, core, agent.model) if self.choices else agent.model
        self._first_model = self.model
        self._has_overflowed = False
        self._offered: tuple[Schema, ...] = ()
        self._shortened: list[overflow.Shortened] = []
        self._wish: WishedOutput | None = None
        self._state = core.state
        self._wrappers = steps.begin(self)
        self._seed_offset = 0 if core.seed_offset and steps.version_1_requests() else core.seed_offset
        self._hurry: Hurry | None = None
        self._attempts: list[Attempt] = []
        self._deltas: DeltaEvents | None = None

    def request(self, tools: Any, tool_choice: Any, output: Any, params: dict[str, Any]) -> Request:
        """The request for the arguments of `complete` and `stream`, on the buffer as it is now."""
        if params:
            check_params(params)
        if self.choices:
            params = chosen_params(self, params)
        if isinstance(output, WishedOutput):
            self._wish = output
            output = output.schema_for(self.model)
        system = self.agent.system
        schemas = self._schemas_of(tools)
        tool_choice = getattr(tool_choice, "name", tool_choice)
        choices = (None, "auto", "none", "required", *(schema.name for schema in schemas))
        if tool_choice not in choices and not self.toolless:
            raise ValueError(
                f"tool_choice is 'auto', 'none', 'required' or an offered tool's name, not {tool_choice!r}."
            )
        return Request(
            system=None if callable(system) else system,
            messages=self._state.messages_to_send(),
            tools=schemas,
            tool_choice=tool_choice if schemas else None,
            output=output if isinstance(output, Schema | None) else Output.of(output).schema,
            params=params,
        )

    def _schemas_of(self, tools: Any) -> tuple[Schema, ...]:
        forms: list[Schema] = []  # The model only fills these in. Nothing runs, so they are safe anywhere.
        if not isinstance(tools, Toolbox):
            runnable = []
            for each in tools if isinstance(tools, Iterable) else [tools]:
                if isinstance(each, Schema):
                    forms.append(each)
                elif isinstance(each, Function):
                    forms.append(each.schema)
                else:
                    runnable.append(each)
            tools = Toolbox(runnable)
        offered = offer(tools, toolless=self.toolless, speculative=self.speculative)
        return (*(tool.schema for tool in offered), *forms)

    @protected
    async def items(
        self,
        request: Request,
        rewrite: Callable[[Request], Request] | None,
        hurry: Hurry | None = None,
    ) -> Reply:
        """Make the call. A `Stream` gives `hurry`, which has that stream read to its end."""
        began = time.perf_counter()
        reply = None
        self._hurry = hurry
        if callable(self.agent.system):
            request = attrs.evolve(request, system=await self._write_system(self.agent.system))
        try:
            start = await self._announce_start(request)
            on_token = [] if self.preparing else hearing(self, Token)
            deltas = None if self.preparing else DeltaEvents.of(self)
            self._deltas = deltas
            self.streamed = hurry is not None or any(each.key is Token for each in on_token)
            self.streamed |= deltas is not None and deltas.wanted
            async with aclosing(self._ask(request, start, rewrite)) as items:
                async for item in items:
                    if not isinstance(item, str):
                        reply = item
                    elif item:
                        if on_token:
                            await emit(self, on_token, Token(**self.ids(), text=item))
                        yield item
                    elif deltas is not None and isinstance(item, Delta):
                        await deltas.tell(item)
            if deltas is not None and self.streamed and reply is not None:
                await deltas.tell_the_rest(reply)
        except BaseException as error:
            await self._announce_end(began, None, error)
            raise
        assert reply is not None
        edited = _as_reply(await self._announce_end(began, reply, None), reply)
        yield edited if edited is reply else with_offer(edited, self._offered)

    async def _ask(
        self, request: Request, start: ModelStart | None, rewrite: Callable[[Request], Request] | None
    ) -> Reply:
        """Pass the request through the wrappers. After an overflow, shorten it and do that once more.

        A journal sees two calls, so that a replay shortens the conversation at the same point.
        """
        has_spoken = False
        while True:
            edited = request if start is None else self._as_edited(request, start)
            final = edited if rewrite is None else rewrite(edited)
            send = functools.partial(self._send, final)
            try:
                async with aclosing(steps.model_call(self._wrappers, self, final, send)) as items:
                    async for item in items:
                        if isinstance(item, str):
                            has_spoken = has_spoken or bool(item)
                            yield item
                        else:
                            overflow.remember(self._shortened, self.model)
                            self._offered = () if final.tool_choice == "none" else final.tools
                            yield with_offer(item, self._offered)
                return
            except ContextOverflowError:
                if has_spoken or self._has_overflowed or not await self._shorten(final, start):
                    raise

    async def _shorten(self, request: Request, start: ModelStart | None) -> bool:
        """Make a request that overflowed shorter, and say whether that could be done."""
        self._has_overflowed = True
        self._attempts = []
        self.replayed = False
        self.model = self._first_model
        self._shortened = overflow.shorten_results(request.messages, self.model)
        if start is None:
            return bool(self._shortened)
        before = start.messages.copy()
        for shrink in start.on_overflow:
            await listeners.call(self, Registration(ModelStart, shrink), start)
        return bool(self._shortened) or start.messages != before

    def _as_it_fits(self, request: Request) -> Request:
        return overflow.with_short_results(request, self.model, self._shortened)

    async def _write_system(self, write: Callable[[Any], object]) -> str | None:
        text = write(self.agent)
        if inspect.isawaitable(text):
            text = await text
        if not isinstance(text, str | None):
            raise TypeError(f"A system prompt's function returns text, not {type(text).__name__}.")
        self._state.system_text = text
        return text

    async def _announce_start(self, request: Request) -> ModelStart | None:
        """Fire `ModelStart`, and return the event as its listeners have left it."""
        heard = hearing(self, ModelStart)
        if not heard:
            return None
        event = ModelStart(
            **self.ids(),
            model=self.model.name,
            system=request.system,
            messages=request.messages,
            tools=list(request.tools),
            params=dict(request.params),
            output=request.output,
        )
        await emit(self, heard, event)
        if isinstance(event.model, ModelName):
            self.model = event.model.model
            self._first_model = self.model
        return event

    def _as_edited(self, request: Request, event: ModelStart) -> Request:
        if isinstance(event.model, ModelName) and self._wish is not None:
            request = attrs.evolve(request, output=self._wish.schema_for(self.model))
        tools = tuple(getattr(each, "schema", each) for each in event.tools)
        return attrs.evolve(
            request,
            system=event.system,
            messages=tuple(event.messages),
            tools=tools,
            tool_choice=request.tool_choice if tools else None,
            params=event.params,
        )

    async def _announce_end(self, began: float, reply: Message | None, error: BaseException | None) -> object:
        """Fire `ModelEnd`, and return the reply as its listeners have left it."""
        try:
            heard = hearing(self, ModelEnd)
            if heard:
                event = ModelEnd(
                    **self.ids(),
                    model=self.model.name,
                    message=reply,
                    error=error,
                    duration=time.perf_counter() - began,
                    usage=self.meter.total,
                    replayed=self.replayed,
                    **server_of(self.model),
                    **(memo_of(reply).get("response", {}) if reply else {}),
                )
                with grace(error):
                    await emit(self, heard, event)
                return event.message
            return reply
        finally:
            self.ended = True
            self._hurry = None
            self._deltas = None

    async def _send(self, request: Request) -> Reply:
        """Try the model, then its fallbacks. There is no retry after text, since that would repeat it."""
        route = Route(self.model)
        pauses = 0
        was_cut = False
        spoken: list[str] = []
        outer_holds = self.holds
        while True:
            attempt = await self._reserve(request, route, was_cut)
            reply = None
            try:
                sent = self._within_budget(route.adjusted(self._as_it_fits(request)), attempt)
                if self._seed_offset:
                    sent = seeded(sent, self.model, self._seed_offset)
                if attempt.place is not None:
                    sent = attempt.place.planned(sent)
                if not self.streamed:
                    reply = await self.model.complete(sent)
                else:
                    self.holds = outer_holds + attempt.holds
                    if self._deltas is not None:
                        sent = self._deltas.ask(sent)
                    async with aclosing(self.model.stream(sent)) as items:
                        async for item in items:
                            if not isinstance(item, str):
                                reply = item
                            elif item:
                                spoken.append(item)
                                yield item
                            elif isinstance(item, Delta):
                                yield item
                reply = _checked(reply, self.model)
            except BaseException as error:
                attempt.settle(getattr(error, "usage", None) if spoken else usage_of(error))
                self.holds = outer_holds
                if isinstance(error, ProviderError):
                    error.model = error.model or self.model.name
                if isinstance(error, IncompleteReplyError) and error.reply is None and spoken:
                    error.reply = Message("assistant", "".join(spoken))
                if spoken or not (isinstance(error, ProviderError) and await route.recover(error)):
                    raise
                continue
            attempt.settle(reply.usage)
            self.holds = outer_holds
            reply = with_earlier_usage(reply, request)
            if reply.finish_reason == PAUSED:
                pauses += 1
                request = going_on(request, reply, pauses)
            elif reply.finish_reason == "length" and not (spoken or was_cut) and self._counts_tokens():
                was_cut = output_limit.deserves_more(request, self.model, attempt, self.budgets)
                if not was_cut:
                    break
            else:
                break
        if reply.finish_reason == "length":
            output_limit.check_cut(reply, request, self.model, attempt)
        if self.streamed and not spoken:
            yield reply.text
        yield reply

    async def _reserve(self, request: Request, route: Route, was_cut: bool) -> Attempt:
        while True:
            await route.wait_out_pause()
            self.model = route.model
            attempt = Attempt(self, self._need(request, was_cut), place_of(self, self.model, request))
            if await attempt.reserve(route):
                break
        self._attempts.append(attempt)
        if self._hurry is not None:
            for hold in attempt.holds:
                hold.ledger.held_by_stream(hold, self._hurry)
        return attempt

    def _need(self, request: Request, was_cut: bool) -> Need:
        price = getattr(self.model, "price", None)
        if not self._counts_tokens():
            return Need(self.model.name, price)
        size = size_of(self._as_it_fits(request))
        given = output_limit.given_limit(request, self.model)
        need = Need(self.model.name, price, size.bound, size.estimate, given or 0)
        return (
            need
            if given
            else output_limit.with_default_output(need, self.model, self.budgets, was_cut=was_cut)
        )

    def _counts_tokens(self) -> bool:
        return any(budget.tokens is not None or budget.usd is not None for budget in self.budgets)

    def _within_budget(self, request: Request, attempt: Attempt) -> Request:
        """The request, asking for no more output than has been reserved."""
        if not self._counts_tokens():
            return request
        is_longest = attempt.output == output_limit.longest_reply(self.model)
        if is_longest and output_limit.given_limit(request, self.model) is None:
            return request  # It is the model's own limit, so the request is as it would be with no budget.
        return attrs.evolve(request, params={**request.params, "max_tokens": attempt.output})

    def used(self) -> Usage:
        return sum((attempt.used for attempt in self._attempts), Usage())

    def charged(self) -> Usage:
        return sum((attempt.charged for attempt in self._attempts), Usage())


def _checked(reply: object, model: Model) -> Message:
    """The reply, with its cost. A user's own model may give no reply at all, or report only tokens."""
    if not isinstance(reply, Message):
        raise IncompleteReplyError(f"{model.name} ended without giving its reply as a Message.")
    if reply.usage is None:
        return reply
    usage = completed(reply.usage, getattr(model, "price", None))
    return reply if usage is reply.usage else attrs.evolve(reply, usage=usage)


def _as_reply(given: object, reply: Message) -> Message:
    """What a `ModelEnd` listener put in the place of `reply`."""
    if isinstance(given, Message):
        return given
    if not isinstance(given, str):
        raise TypeError(f"ModelEnd.message takes a Message or text, not {type(given).__name__}.")
    if given == reply.text:
        return reply
    # The echo and the logprobs spell out the old text, and a citation may quote it.
    citations = []
    for citation in reply.citations:
        quotes_old_text = citation.text and citation.text in reply.text and citation.text not in given
        citations.append(attrs.evolve(citation, text=None) if quotes_old_text else citation)
    return attrs.evolve(reply, content=given, echo=None, logprobs=(), citations=citations)
