"""Chooses the context that an Ollama server loads a model with, and checks that the model can see images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.request import Request
from espy._values.tokens import size_of
from espy._values.usage import REFUSED, Usage
from espy.errors import ADJUSTED, ContextOverflowError, ProviderError
from espy.providers.endpoint import Endpoint
from espy.providers.exchange import Exchange
from espy.providers.wires.ollama import CONTEXT_HINT
from espy.providers.wires.wire import count, dump

_LEAST_CONTEXT = 8192
_ROOM_FOR_REPLY = 4096  # Where there is no `max_tokens`.


@attrs.frozen
class _Facts:
    """What the server says of a model. `context` is 0 where it says nothing."""

    context: int
    is_blind: bool


class OllamaModel:
    """Ollama loads a model again whenever the context changes. So the size only ever doubles."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model
        self._name = f"{endpoint.provider.name}:{model}"
        self._context = _LEAST_CONTEXT
        self._facts: _Facts | None = None

    async def prepare(self, request: Request, params: Mapping[str, Any]) -> Request:
        """The request, with the context that it needs."""
        await self._check_images(request)
        if "num_ctx" in ((params.get("extra_body") or {}).get("options") or ()):
            return request
        needed = size_of(request).estimate + (params.get("max_tokens") or _ROOM_FOR_REPLY)
        context = max(self._context, request.hints.get(CONTEXT_HINT, 0))
        while context < needed:
            context *= 2
        if context > self._context:
            context = min(context, (await self._look_up()).context or context)
        return attrs.evolve(request, hints={**request.hints, CONTEXT_HINT: context})

    def note_success(self, request: Request) -> None:
        self._context = max(self._context, request.hints.get(CONTEXT_HINT, 0))

    async def after_failure(self, request: Request, error: ProviderError) -> None:
        """The size of a request is only an estimate. If it was too low, the next attempt asks for more."""
        context = request.hints.get(CONTEXT_HINT)
        if isinstance(error, ContextOverflowError) and context and context < (await self._look_up()).context:
            error.code = ADJUSTED
            error.retryable = True
            error.hints = {CONTEXT_HINT: 2 * context}

    async def _check_images(self, request: Request) -> None:
        """Ollama would answer as if the images were not there."""
        seen = [each for each in request.messages if each.role in ("user", "tool")]
        images = [image for message in seen for image in message.images]
        if any(image.url for image in images):
            reason = "does not fetch an image from a URL. Download the image, and give its path."
        elif images and (await self._look_up()).is_blind:
            reason = "reads text only. Remove the image, or use a model with vision."
        else:
            return
        raise ProviderError(f"{self._name} {reason}", code="unsupported_file", usage=REFUSED)

    async def _look_up(self) -> _Facts:
        if self._facts is None:
            self._facts = await self._ask_server()
        return self._facts

    async def _ask_server(self) -> _Facts:
        exchange = Exchange(self._endpoint, self._name)
        try:
            await exchange.reserve()
            await exchange.send("/api/show", dump({"model": self._model}))
            shown = await exchange.json()
            info = shown.get("model_info") or {}
            context = count(info, f"{info.get('general.architecture')}.context_length")
            return _Facts(context, "vision" not in shown.get("capabilities", ["vision"]))
        except Exception as error:
            failure = exchange.explain(error)
        finally:
            await exchange.close()
        failure.usage = failure.usage or Usage()
        raise failure
