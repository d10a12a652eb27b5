"""`CompletionModel`, the public class for a provider's model, and the choice of a default model."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from espy._values.messages import Message
from espy._values.prices import ListPrice, Price
from espy._values.request import Model, Request
from espy.providers import identity
from espy.providers.catalog import LOCAL, PROVIDERS, check_params, check_retries, parse_spec
from espy.providers.credentials import ApiKey
from espy.providers.endpoint import Endpoint
from espy.providers.pacing import Rates
from espy.providers.wires.caching import CacheRules, rules_for

if TYPE_CHECKING:
    from espy.providers.session import Session

__all__ = [
    "CompletionModel",
    "as_model",
    "check_params",
    "default_model",
    "has_standard_server",
    "takes_tools_with_output",
]


class CompletionModel:
    """A provider's model, such as `CompletionModel("openai:gpt-6-luna", max_tokens=500)`.

    One model serves any number of agents, threads and event loops. Making one imports no SDK and needs
    no key: a missing key is an `AuthError` at the first call.

    Args:
        spec: `"PROVIDER:NAME"`. The providers are `openai` (Responses), `openai-chat` (Chat Completions,
            so any compatible server), `azure`, `anthropic`, `gemini`, `openrouter`, `deepseek`, `groq`,
            `mistral`, `xai`, `together`, `fireworks`, `cerebras`, `moonshot`, `ollama` and `local`.
        base_url: The server, in place of the provider's own or its variable's.
        api_key: The key, in place of the provider's variable, which goes only to the provider's own hosts
            and to the address in its variable. It is never shown, saved or pickled. For a key that
            rotates, give a sync or async function, which is called for each request.
        headers: More HTTP headers for each request. They are kept as secret as the key is.
        client: Your own async SDK client, such as Bedrock's. You close it.
        timeout: The seconds that the server may stay silent, 600 by default.
        max_retries: How often an agent repeats a call that may succeed later.
        fallback: The model or models that an agent tries, in order, when this one fails.
        price: What the model costs, in place of its published price.
        rpm: The most requests to send in a minute. Calls wait their turn.
        tpm: The most tokens, of input and output, to use in a minute.
        stagger: Whether calls that share a long prefix wait for the first of them to have it cached.
        strict: With `False`, no tool or output is sent as a strict schema.
        **params: `temperature`, `max_tokens`, `top_p`, `stop`, `presence_penalty`, `frequency_penalty`,
            `seed`, `reasoning_effort`, `logprobs` and `extra_body`.
             One that the wire lacks is left out, with a warning.
    """

    def __init__(
        self,
        spec: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        timeout: float | None = None,
        max_retries: int = 2,
        fallback: Model | str | Iterable[Model | str] | None = None,
        price: Price | None = None,
        rpm: float | None = None,
        tpm: float | None = None,
        stagger: bool = True,
        strict: bool = True,
        **params: Any,
    ) -> None:
        provider, model = parse_spec(spec)
        check_params(params)
        model = model or provider.default_model
        if fallback is None:
            fallback = ()
        elif isinstance(fallback, str) or not isinstance(fallback, Iterable):
            fallback = (fallback,)
        self.name = f"{provider.name}:{model}"
        self.params: Mapping[str, Any] = {name: value for name, value in params.items() if value is not None}
        self.max_retries = check_retries(max_retries)
        self.fallback: tuple[Model, ...] = tuple(map(as_model, fallback))
        self.price: Price | ListPrice = provider.price(model, price)
        self._endpoint = Endpoint(provider, base_url, api_key, client, timeout, headers)
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {strict!r:.60}.")
        self._strict = strict
        self._session: Session | None = None
        self.stagger = stagger
        self._rates = None if rpm is None and tpm is None else Rates(rpm, tpm)

    @classmethod
    def default_openai(cls, api_key: ApiKey = None) -> Self:
        """OpenAI's small current model, on the Responses API."""
        return cls(f"openai:{PROVIDERS['openai'].default_model}", api_key=api_key)

    @classmethod
    def default_anthropic(cls, api_key: ApiKey = None) -> Self:
        """Anthropic's small current model."""
        return cls(f"anthropic:{PROVIDERS['anthropic'].default_model}", api_key=api_key)

    @property
    def has_standard_server(self) -> bool:
        """Whether it calls its provider's own server, with no address, client or headers that you gave."""
        return self._endpoint.is_standard

    @property
    def longest_reply(self) -> int:
        """The most tokens that it is taken to write when `max_tokens` is unset. A budget may reserve them."""
        return self._endpoint.provider.quirks.longest_reply

    @property
    def provider_name(self) -> str:
        """Who runs its server, as OpenTelemetry names providers: `"groq"`, or `"openai_compatible"`."""
        return identity.provider_name(self._endpoint)

    @property
    def server_origin(self) -> str:
        """The scheme, host and port of its server."""
        return self._endpoint.origin

    async def complete(self, request: Request) -> Message:
        """The whole reply, from one attempt. The agent does the retries and the fallback."""
        [reply] = [each async for each in self._call(request, stream=False)]
        assert isinstance(reply, Message)
        return reply

    def stream(self, request: Request) -> AsyncGenerator[str | Message, None]:
        """Each piece of text and then the whole reply, from one attempt. Closing it closes the request."""
        return self._call(request, stream=True)

    def _call(self, request: Request, *, stream: bool) -> AsyncGenerator[str | Message, None]:
        check_params(request.params)
        if self._session is None:
            from espy.providers.session import Session  # This loads httpx, so it waits for the first call.

            model = self.name.partition(":")[2]
            self._session = Session(self._endpoint, model, self.price, strict=self._strict)
        return self._session.call(request, self.params, stream, self._rates)

    async def aclose(self) -> None:
        """Close its idle connections and its fallbacks' now. This is optional, and the model stays usable."""
        await self._endpoint.aclose()
        for model in self.fallback:
            if isinstance(model, CompletionModel):
                await model.aclose()

    def __repr__(self) -> str:
        arguments = [repr(self.name)]
        for name, value in self.params.items():
            # extra_body may hold a gateway's credentials.
            shown = "..." if name == "extra_body" else repr(value)
            arguments.append(f"{name}={shown}")
        return f"CompletionModel({', '.join(arguments)})"


@functools.lru_cache(maxsize=256)
def cache_rules(name: str) -> CacheRules | None:
    """How the model of this name caches the start of a request, or `None` if espy has no part in that."""
    prefix, _, model = name.partition(":")
    provider = PROVIDERS.get(prefix)
    return rules_for(model, provider.quirks.caching) if provider else None


def destination_of(model: Model) -> str:
    """Where and how the model's requests go, with no secret in it. It is empty for a class of the user's."""
    if not isinstance(model, CompletionModel):
        return ""
    destination = model._endpoint.destination()
    return destination if model._strict else f"{destination} not strict"


def has_standard_server(model: Model) -> bool:
    """Whether the model's name alone is enough to reach the same server again.

    That is not so for a model with its own address or client, or for a class of the user's.
    """
    return isinstance(model, CompletionModel) and model.has_standard_server


def takes_tools_with_output(model: Model) -> bool:
    """Whether it is known to call tools in a request that also has a schema for the answer."""
    if not isinstance(model, CompletionModel):
        return False
    prefix, _, name = model.name.partition(":")
    provider = PROVIDERS.get(prefix)
    if provider is None or not provider.tools_with_output:
        return False
    if name.removeprefix("models/").startswith(provider.older_models):
        return False
    return model.has_standard_server or not provider.output_stops_tools_elsewhere


def as_model(model: Model | str) -> Model:
    """`model` itself, or the `CompletionModel` that a spec string names."""
    if isinstance(model, str):
        return CompletionModel(model)
    # Checked by hand, because isinstance on a Protocol is slow.
    if (
        hasattr(model, "complete")
        and hasattr(model, "stream")
        and isinstance(getattr(model, "name", None), str)
    ):
        return model
    raise TypeError(
        'A model is a CompletionModel, a "PROVIDER:NAME" string, or has name, complete and stream; '
        f"not {type(model).__name__}."
    )


def default_model() -> CompletionModel:
    """The model that `ESPY_MODEL` names; else that of the first provider whose key is set; else `local`.

    It says on stderr which it picked.
    """
    spec, reason = _choose_default()
    try:
        model = CompletionModel(spec)
    except ValueError as error:
        raise ValueError(f"The default model ({reason}) cannot be used: {error}") from None
    print(f"espy: using {model.name} ({reason})", file=sys.stderr)
    return model


def _choose_default() -> tuple[str, str]:
    """The default model's spec, and the reason for choosing it."""
    spec = os.environ.get("ESPY_MODEL", "").strip()
    if spec:
        return spec, "from ESPY_MODEL"
    for provider in PROVIDERS.values():
        variable = provider.key_variable_in_use()
        if provider.picked_by_default and variable:
            return f"{provider.name}:{provider.default_model}", f"{variable} is set"
    return LOCAL.name, "no API key is set; ESPY_MODEL picks another"
