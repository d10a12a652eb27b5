"""The providers that espy knows, one row each, and the params that a call may have."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import attrs

from espy._values.parts import PDF
from espy._values.prices import ListPrice, Price
from espy.providers.wires.caching import AUTOMATIC, CLAUDE, GPT, CacheRules
from espy.providers.wires.quirks import Quirks

if TYPE_CHECKING:
    from espy.providers.wires.wire import Wire


@attrs.frozen(kw_only=True)
class Provider:
    """All that espy knows about one provider. Other code reads these fields, and never tests the name.

    Attributes:
        name: The `PROVIDER` of `"PROVIDER:NAME"`.
        wire: Imports and returns the class of the wire that it speaks.
        url: The base URL of its API. It is empty if each customer has an address of their own.
        url_variable: The environment variable that replaces `url`.
        read_url: Turns the value of that variable, or a `base_url`, into a base URL.
        key_variables: The environment variables that may hold its key. The first one that is set is used.
            A provider that has none runs on the user's own computer, and costs nothing.
        other_hosts: Its hosts besides that of `url`. Each stands for its subdomains too.
        is_imitated: Many other servers speak its API, and some of them need no key.
        price_list: Its provider id in genai-prices.
        default_model: Its small current model.
        default_embedding_model: The embedding model that is used when a spec names none.
        has_embeddings: `EmbeddingModel` can use it.
        picked_by_default: `default_model()` picks it when its key is set. An earlier row wins.
        run_by_espy: espy runs the model itself, so there is no address or key to give.
            A spec may leave out the model's name.
        tools_with_output: Its models can call tools in a request that also has a schema for the answer.
        older_models: That is not so for the models whose names start with one of these.
        output_stops_tools_elsewhere: That is not known of other servers that it is pointed at. Many of them
            hold the whole reply to the schema, and then no tool is ever called.
        telemetry_name: Its `gen_ai.provider.name` in OpenTelemetry, if that is not `name`.
        telemetry_name_elsewhere: That name at an unknown address, if other servers imitate this provider.
        quirks: How it departs from its wire.
    """

    name: str
    wire: Callable[[], type[Wire]]
    url: str = ""
    url_variable: str = ""
    read_url: Callable[[str], str] = str
    key_variables: tuple[str, ...] = ()
    other_hosts: tuple[str, ...] = ()
    is_imitated: bool = False
    price_list: str | None = None
    default_model: str = ""
    default_embedding_model: str = ""
    has_embeddings: bool = False
    picked_by_default: bool = False
    run_by_espy: bool = False
    tools_with_output: bool = False
    older_models: tuple[str, ...] = ()
    output_stops_tools_elsewhere: bool = False
    telemetry_name: str = ""
    telemetry_name_elsewhere: str = ""
    quirks: Quirks = attrs.field(factory=Quirks)

    def key_variable_in_use(self) -> str | None:
        """The first of its key variables that is set."""
        for variable in self.key_variables:
            if os.environ.get(variable, "").strip():
                return variable
        return None

    def key_from_environment(self) -> str | None:
        variable = self.key_variable_in_use()
        return os.environ[variable].strip() if variable else None

    def url_from_environment(self) -> str:
        value = os.environ.get(self.url_variable, "").strip()
        return self.read_url(value) if value else self.url

    def runs(self, url: str) -> bool:
        """Whether this address is the provider's own, or is on another of its hosts and uses HTTPS."""
        address = urlsplit(url)
        hosts = filter(None, (urlsplit(self.url).hostname, *self.other_hosts))
        is_own_host = any(f".{address.hostname}".endswith(f".{host}") for host in hosts)
        return address[:2] == urlsplit(self.url)[:2] or (address.scheme == "https" and is_own_host)

    def shares_environment_with(self, url: str) -> bool:
        """Whether the key and the account's headers in the environment are meant for this address."""
        return self.runs(url) or url.rstrip("/") == self.url_from_environment().rstrip("/")

    def price(self, model: str, given: Price | None) -> Price | ListPrice:
        """The price that the user gave, or else the model's published price."""
        if given is None:
            listed = model.removeprefix("models/")  # Google shows its models' names with this in front.
            return ListPrice(self.price_list, listed) if self.key_variables else Price(0, 0)
        if not isinstance(given, Price):
            raise TypeError(f"price is a Price(input, output) in dollars per million tokens, not {given!r}.")
        return given

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only the name is read from a pickle, so that rows can gain and change fields.
        row = PROVIDERS[state["name"]]
        for field in attrs.fields(Provider):
            object.__setattr__(self, field.name, getattr(row, field.name))


# A wire is imported at its first call, which keeps `import espy` fast.
def _chat() -> type[Wire]:
    from espy.providers.wires.chat import Chat

    return Chat


def _responses() -> type[Wire]:
    from espy.providers.wires.responses import Responses

    return Responses


def _messages() -> type[Wire]:
    from espy.providers.wires.anthropic import Messages

    return Messages


def _gemini() -> type[Wire]:
    from espy.providers.wires.gemini import Gemini

    return Gemini


def _ollama() -> type[Wire]:
    from espy.providers.wires.ollama import Ollama

    return Ollama


def _read_ollama_host(value: str) -> str:
    """OLLAMA_HOST is also the server's own setting, so it may be just a host, or just a port."""
    if "://" not in value:
        if value.startswith(":"):
            value = f"localhost{value}"
        parts = urlsplit(f"http://{value}")
        default_port = "" if parts.port else ":11434"
        value = f"http://{parts.netloc}{default_port}{parts.path}"
    return value.rstrip("/").removesuffix("/v1")


def _read_azure_endpoint(value: str) -> str:
    """The address of the v1 API. Azure's portal shows a resource's address bare, or with an older path."""
    parts = urlsplit(value)
    root = re.split(r"/openai(?:/|$)", parts.path)[0].rstrip("/")
    query = "&".join(each for each in parts.query.split("&") if not each.startswith("api-version="))
    return parts._replace(path=f"{root}/openai/v1", query=query).geturl()


_REASONING_GPTS = r"gpt-(5\.[1-9]|[6-9])"  # Those whose reasoning can be turned off.
LOCAL = Provider(
    name="local",
    wire=_chat,
    default_model="ibm-granite/granite-4.0-350m",
    default_embedding_model="Xenova/all-MiniLM-L6-v2",
    has_embeddings=True,
    run_by_espy=True,
    quirks=Quirks(
        caching=(),  # Its calls queue for one slot, which keeps the last prompt.
        longest_reply=1024,  # Or a small model that starts to repeat itself would fill the context.
    ),
)
_ROWS = (
    Provider(
        name="openai",
        telemetry_name_elsewhere="openai_compatible",
        tools_with_output=True,
        wire=_responses,
        url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        price_list="openai",
        default_model="gpt-6-luna",
        has_embeddings=True,
        picked_by_default=True,
        quirks=Quirks(
            base64_embeddings=True,
            file_types=(PDF, "text/"),
            fetches_files=True,
            provider_tools=("web_search", "code_execution"),
            no_logprobs_with_reasoning=_REASONING_GPTS,
            gets_account_headers=True,
            caching=(GPT, AUTOMATIC),
            tpm_counts_output_limit=True,
        ),
    ),
    Provider(
        name="openai-chat",
        telemetry_name="openai",
        telemetry_name_elsewhere="openai_compatible",
        tools_with_output=True,
        output_stops_tools_elsewhere=True,
        wire=_chat,
        url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        is_imitated=True,
        price_list="openai",
        default_model="gpt-6-luna",
        has_embeddings=True,
        quirks=Quirks(
            output_limit_field="max_completion_tokens",
            call_id_pattern=r"[!-~]{1,40}",
            file_types=(PDF,),
            provider_tools=("web_search",),
            no_logprobs_with_reasoning=_REASONING_GPTS,
            no_reasoning_with_tools=("luna",),
            gets_account_headers=True,
            caching=(GPT, AUTOMATIC),
            tpm_counts_output_limit=True,
        ),
    ),
    Provider(
        name="azure",
        telemetry_name="azure.ai.openai",
        tools_with_output=True,
        wire=_responses,
        url_variable="AZURE_OPENAI_ENDPOINT",
        read_url=_read_azure_endpoint,
        key_variables=("AZURE_OPENAI_API_KEY",),
        other_hosts=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        price_list="azure",
        has_embeddings=True,
        quirks=Quirks(
            base64_embeddings=True,
            file_types=(PDF,),
            provider_tools=("web_search", "code_execution"),
            no_logprobs_with_reasoning=_REASONING_GPTS,
            tpm_counts_output_limit=True,
        ),
    ),
    Provider(
        name="anthropic",
        tools_with_output=True,
        wire=_messages,
        url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        price_list="anthropic",
        default_model="claude-haiku-5-5",
        picked_by_default=True,
        quirks=Quirks(
            gets_account_headers=True,
            caching=(*CLAUDE, CacheRules("", 1024, "cache_control")),
            tpm_counts_cache_reads=False,
            longest_reply=8192,  # The API requires a limit, and this is the one that is sent by default.
            file_types=(PDF,),
            fetches_files=True,
            most_file_bytes=24 * 10**6,  # A request may have 32 MB.
            provider_tools=("web_search", "code_execution"),
        ),
    ),
    Provider(
        name="moonshot",
        telemetry_name="moonshot_ai",
        wire=_chat,
        url="https://api.moonshot.ai/v1",
        url_variable="MOONSHOT_BASE_URL",
        key_variables=("MOONSHOT_API_KEY",),
        other_hosts=("api.moonshot.cn",),
        price_list="moonshotai",
        default_model="kimi-k3",
        picked_by_default=True,
        quirks=Quirks(calls_need_reasoning=True),
    ),
    Provider(
        name="gemini",
        telemetry_name="gcp.gemini",
        tools_with_output=True,
        older_models=("gemini-1", "gemini-2", "gemma"),
        wire=_gemini,
        url="https://generativelanguage.googleapis.com/v1beta",  # Only v1beta has the "-latest" names.
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        price_list="google",
        default_model="gemini-3.5-flash-lite",
        has_embeddings=True,
        quirks=Quirks(
            embedding_wire="gemini",
            most_embedding_texts=100,
            caching=(CacheRules("", 4096),),
            file_types=(PDF, "text/", "audio/", "video/"),
            fetches_files=True,
            provider_tools=("web_search", "code_execution"),
        ),
    ),
    Provider(
        name="openrouter",
        wire=_chat,
        url="https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        price_list="openrouter",
        default_model="openai/gpt-6-luna",
        has_embeddings=True,
        quirks=Quirks(
            caching=(*CLAUDE, GPT, AUTOMATIC),
            file_types=(PDF,),
            reports_cost=True,
        ),
    ),
    Provider(
        name="deepseek",
        wire=_chat,
        url="https://api.deepseek.com",
        key_variables=("DEEPSEEK_API_KEY",),
        price_list="deepseek",
        default_model="deepseek-flash",
        # Its cache keeps only whole requests, so calls that wait for each other would gain nothing.
        quirks=Quirks(calls_need_reasoning=True, caching=(), lacks=("tool_choice", "json_schema")),
    ),
    Provider(
        name="groq",
        wire=_chat,
        url="https://api.groq.com/openai/v1",
        key_variables=("GROQ_API_KEY",),
        price_list="groq",
        default_model="openai/gpt-oss-20b",
        quirks=Quirks(output_limit_field="max_completion_tokens", lacks=("logprobs", "output_with_tools")),
    ),
    Provider(
        name="mistral",
        telemetry_name="mistral_ai",
        wire=_chat,
        url="https://api.mistral.ai/v1",
        key_variables=("MISTRAL_API_KEY",),
        other_hosts=("mistral.ai",),
        price_list="mistral",
        default_model="mistral-small-latest",
        has_embeddings=True,
        quirks=Quirks(
            call_id_pattern=r"[A-Za-z0-9]{9}",
            seed_field="random_seed",
            dimensions_field="output_dimension",
            takes_names=False,
            lacks=("stream_options", "logprobs", "repeated_roles"),
        ),
    ),
    Provider(
        name="xai",
        telemetry_name="x_ai",
        wire=_chat,
        url="https://api.x.ai/v1",
        key_variables=("XAI_API_KEY",),
        price_list="x-ai",
        default_model="grok-4.3",
        quirks=Quirks(output_limit_field="max_completion_tokens"),
    ),
    Provider(
        name="together",
        wire=_chat,
        url="https://api.together.ai/v1",
        key_variables=("TOGETHER_API_KEY",),
        other_hosts=("api.together.xyz",),
        price_list="together",
        default_model="zai-org/GLM-5.3-Flash",
        has_embeddings=True,
        quirks=Quirks(logprobs_value=1),
    ),
    Provider(
        name="fireworks",
        wire=_chat,
        url="https://api.fireworks.ai/inference/v1",
        key_variables=("FIREWORKS_API_KEY",),
        price_list="fireworks",
        default_model="accounts/fireworks/models/kimi-k3",
        has_embeddings=True,
        quirks=Quirks(lacks=("output_with_tools",)),
    ),
    Provider(
        name="cerebras",
        wire=_chat,
        url="https://api.cerebras.ai/v1",
        key_variables=("CEREBRAS_API_KEY",),
        price_list="cerebras",
        default_model="gpt-oss-120b",
        quirks=Quirks(output_limit_field="max_completion_tokens", lacks=("output_with_tools",)),
    ),
    Provider(
        name="ollama",
        wire=_ollama,
        url="http://localhost:11434",
        url_variable="OLLAMA_HOST",
        read_url=_read_ollama_host,
        has_embeddings=True,
        quirks=Quirks(
            embedding_wire="ollama",
            ignores_tool_choice=True,
            drops_references=True,
            hides_output_schema=True,
            lacks=("output_with_tools",),
        ),
    ),
    LOCAL,
)
PROVIDERS = {row.name: row for row in _ROWS}

# For each param: what it must be, in words for an error message, and the types that it may have.
_NUMBER = ("a number", (int, float))
PARAMS: dict[str, tuple[str, tuple[type, ...]]] = {
    "temperature": _NUMBER,
    "max_tokens": ("a whole number", (int,)),
    "top_p": _NUMBER,
    "stop": ("a string or a list of strings", (str, list, tuple)),
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "seed": ("a whole number", (int,)),
    "reasoning_effort": ("a string", (str,)),
    "logprobs": ("True or False", (bool,)),
    "extra_body": ("a dict", (Mapping,)),
}


def _suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a misspelt word, or nothing if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word.lower(), choices, 1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def parse_spec(spec: str) -> tuple[Provider, str]:
    """The provider and the model's name in `"PROVIDER:NAME"`. The name is empty if it may be left out."""
    if not isinstance(spec, str):
        raise TypeError(f'A model is named by a "PROVIDER:NAME" string, not by {type(spec).__name__}.')
    prefix, _, name = spec.partition(":")
    prefix = prefix.strip()
    name = name.strip()
    if prefix not in PROVIDERS:
        raise ValueError(
            f"Unknown provider {prefix[:20]!r}.{_suggest(prefix, PROVIDERS)} "
            f'Write "PROVIDER:NAME", where PROVIDER is one of {", ".join(PROVIDERS)}.'
        )
    provider = PROVIDERS[prefix]
    if not name and not provider.run_by_espy:
        raise ValueError(f'{spec!r} names no model. Write "{prefix}:{provider.default_model or "NAME"}".')
    return provider, name


def check_params(params: Mapping[str, Any]) -> None:
    """Raise `TypeError` for an unknown param or a value of the wrong type. `None` means unset."""
    for name, value in params.items():
        if name not in PARAMS:
            known = [*PARAMS, "base_url", "api_key", "timeout", "rpm", "tpm", "stagger"]
            raise TypeError(
                f"Unknown param {name!r}.{_suggest(name, known)} "
                f"The params are {', '.join(PARAMS)}; a provider's own go in extra_body."
            )
        if value is not None:
            _check_value(name, value)


def _check_value(name: str, value: Any) -> None:
    wanted, types = PARAMS[name]
    has_right_type = isinstance(value, types) and isinstance(value, bool) == (bool in types)
    if has_right_type and name == "stop":
        has_right_type = all(isinstance(each, str) for each in value)
    if not has_right_type:
        raise TypeError(f"{name} must be {wanted}, not {value!r:.60}.")
    if name == "max_tokens" and value < 1:
        raise ValueError(f"max_tokens must be at least 1, not {value}.")
    if name == "extra_body":
        for field in ("input", "messages", "stream"):
            if field in value:
                raise ValueError(f"extra_body cannot set {field!r}, which espy writes itself.")


def check_retries(max_retries: int) -> int:
    """Return `max_retries`, or raise `ValueError` if it is not a count."""
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValueError(f"max_retries must be a whole number, 0 or more; not {max_retries!r}.")
    return max_retries
