"""One model call: its request, its events, and the way through the layers to the model."""

from __future__ import annotations

import inspect
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import attrs

from espy._concurrency.interrupts import protected
from espy._engine import handoff, listeners, wrappers
from espy._engine.chain import Layer, Response, ResponseStream, RoutedRequest, chain, fields_of
from espy._engine.choices import chosen_model, chosen_params
from espy._engine.events import ModelEnd, ModelName, ModelStart, Token
from espy._engine.listeners import emit, listeners_for, reporting
from espy._engine.registry import Registration
from espy._engine.run import Run, current
from espy._engine.toolbox import Toolbox, offer, with_offer
from espy._engine.turn_lock import Drain
from espy._tools.notation import Function
from espy._tools.output import Output
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Model, Request, Schema, with_fallbacks
from espy._values.usage import completed
from espy.errors import IncompleteReplyError, ProviderError
from espy.providers.identity import server_of
from espy.providers.model import check_params, takes_tools_with_output

if TYPE_CHECKING:
    from espy._agent.agent import Agent

_TOOL_CHOICES = (None, "auto", "none", "required")


@attrs.define
class OptionalOutput:
    """An `output` that is asked for only where the model can still call tools under it.

    Attributes:
        sent: Whether the latest call asked for it.
    """

    schema: Schema
    sent: bool = False

    def schema_for(self, model: Model) -> Schema | None:
        self.sent = all(map(takes_tools_with_output, with_fallbacks(model)))
        return self.schema if self.sent else None


class ModelCall(Run):
    """One call, streamed or not. Any task may read a stream, so nothing is kept in the task's context.

    The arguments after `layers` are those of `Agent.complete`.

    Attributes:
        request: What the buffer held when the call began, before any listener's changes.
        drain: If a `Stream` is reading the reply, a function that has it read to the end.
    """

    drain: Drain | None = None

    def __init__(
        self,
        agent: Agent,
        layers: Sequence[Layer],
        tools: Any,
        tool_choice: Any,
        output: Any,
        rewrite: Callable[[Request], Request] | None,
        params: dict[str, Any],
    ) -> None:
        super().__init__(agent, current())
        self.optional_output = output if isinstance(output, OptionalOutput) else None
        self.wrappers = wrappers.begin(self)
        handoff.join_holder(self, handoff.holder_of(agent))
        self._layers = layers
        self._rewrite = rewrite
        self._model = chosen_model(self, agent.model)
        self._last_model = self._model
        self._start: ModelStart | None = None
        self._streamed = False
        self._replayed = False
        self.request = self._build_request(tools, tool_choice, output, params)

    @protected
    async def items(self, drain: Drain | None = None) -> AsyncGenerator[str | Message, None]:
        """Make the call. Yield each piece of the reply's text, if it streams, and then the whole reply."""
        began = time.perf_counter()
        self.drain = drain
        if callable(self.agent.system):
            self.request = attrs.evolve(self.request, system=await self._write_system(self.agent.system))
        try:
            await self._announce_start()
            on_token = [] if self.context.preparing else listeners_for(self, Token)
            self._streamed = drain is not None or any(each.key is Token for each in on_token)
            async with aclosing(chain(self, self._layers, self._ask_model)(self._routed())) as items:
                async for item in items:
                    if isinstance(item, Response):
                        response = item
                    elif item:
                        if on_token:
                            await emit(self, on_token, Token(**self.ids(), text=item))
                        yield item
        except BaseException as error:
            await self._announce_end(began, None, error)
            raise
        offered = () if response.request.tool_choice == "none" else response.request.tools
        reply = with_offer(response.message, offered)
        edited = _as_reply(await self._announce_end(began, reply, None), reply)
        yield edited if edited is reply else with_offer(edited, offered)

    async def _ask_model(self, routed: RoutedRequest) -> ResponseStream:
        """The end of the chain: one request to one model."""
        model = routed.model
        request = Request(**fields_of(routed))
        context = self.context
        reply = None
        try:
            if routed.streamed:
                self.update(held=context.held + routed.held)  # Its listeners run while it holds these.
                async with aclosing(model.stream(request)) as items:
                    async for item in items:
                        if isinstance(item, str):
                            yield item
                        else:
                            reply = item
            else:
                reply = await model.complete(request)
            reply = _checked(reply, model)
        except ProviderError as error:
            error.model = error.model or model.name
            raise
        finally:
            self.context = context
        yield Response(reply, routed)

    # For layers

    def note_model(self, model: Model) -> None:
        """Have `ModelEnd` name this model, which is the one that is now being tried."""
        self._last_model = model

    def note_replay(self) -> None:
        """Have `ModelEnd` say that the outcome came from a record, and not from a model."""
        self._replayed = True

    async def after_overflow(self) -> RoutedRequest:
        """Let the `ModelStart` listeners shorten a request that was too long, and return it afresh."""
        self._replayed = False
        for shorten in self._start.on_overflow if self._start else ():
            await listeners.call(self, Registration(ModelStart, shorten), self._start)
        return self._routed()

    # The request

    def _build_request(self, tools: Any, tool_choice: Any, output: Any, params: dict[str, Any]) -> Request:
        if params:
            check_params(params)
        if isinstance(output, OptionalOutput):
            output = self.optional_output and self.optional_output.schema_for(self._model)
        system = self.agent.system
        schemas = self._schemas_of(tools)
        tool_choice = getattr(tool_choice, "name", tool_choice)
        is_valid = tool_choice in _TOOL_CHOICES or any(tool_choice == schema.name for schema in schemas)
        if not (is_valid or self.context.no_tools):
            raise ValueError(
                f"tool_choice is 'auto', 'none', 'required' or an offered tool's name, not {tool_choice!r}."
            )
        return Request(
            system=None if callable(system) else system,
            messages=self.core.conversation.messages_to_send(),
            tools=schemas,
            tool_choice=tool_choice if schemas else None,
            output=output if isinstance(output, Schema | None) else Output.of(output).schema,
            params=chosen_params(self, params),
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
        return (*[tool.schema for tool in offer(tools, self)], *forms)

    async def _write_system(self, write: Callable[[Any], object]) -> str | None:
        text = write(self.agent)
        if inspect.isawaitable(text):
            text = await text
        if not isinstance(text, str | None):
            raise TypeError(f"A system prompt's function returns text, not {type(text).__name__}.")
        self.core.conversation.system_text = text
        return text

    def _routed(self) -> RoutedRequest:
        """The request as the `ModelStart` listeners and `rewrite` have left it."""
        request = self.request if self._start is None else _as_edited(self.request, self._start)
        if self._rewrite is not None:
            request = self._rewrite(request)
        return RoutedRequest(
            **fields_of(request),
            models=tuple(with_fallbacks(self._model)),
            streamed=self._streamed,
            meters=self.context.meters,
        )

    # Events

    async def _announce_start(self) -> None:
        heard = listeners_for(self, ModelStart)
        if not heard:
            return
        request = self.request
        self._start = ModelStart(
            **self.ids(),
            model=self._model.name,
            system=request.system,
            messages=request.messages,
            tools=list(request.tools),
            params=dict(request.params),
            output=request.output,
        )
        self._start._listeners = heard
        await emit(self, heard, self._start)
        if isinstance(self._start.model, ModelName):
            self._model = self._start.model.model
            self._last_model = self._model
            if self.optional_output is not None:
                self.request = attrs.evolve(request, output=self.optional_output.schema_for(self._model))

    async def _announce_end(self, began: float, reply: Message | None, error: BaseException | None) -> object:
        """Fire `ModelEnd`, and return the reply as its listeners have left it."""
        try:
            heard = listeners_for(self, ModelEnd)
            if not heard:
                return reply
            event = ModelEnd(
                **self.ids(),
                model=self._last_model.name,
                message=reply,
                error=error,
                duration=time.perf_counter() - began,
                usage=self.meter.total,
                replayed=self._replayed,
                **server_of(self._last_model),
                **(memo_of(reply).get("response", {}) if reply else {}),
            )
            with reporting(error):
                await emit(self, heard, event)
            return event.message
        finally:
            self.ended = True
            self.drain = None


def _as_edited(request: Request, event: ModelStart) -> Request:
    tools = tuple(getattr(each, "schema", each) for each in event.tools)
    return attrs.evolve(
        request,
        system=event.system,
        messages=tuple(event.messages),
        tools=tools,
        tool_choice=request.tool_choice if tools else None,
        params=event.params,
    )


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
