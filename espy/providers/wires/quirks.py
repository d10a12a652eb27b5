"""The ways in which providers that speak the same wire differ from each other."""

from __future__ import annotations

from typing import Literal

import attrs

from espy.providers.wires.caching import AUTOMATIC, CacheRules


@attrs.frozen(kw_only=True)
class Quirks:
    """How one provider departs from its wire. The defaults suit most OpenAI-compatible servers.

    To handle a new difference, add a field here, set it in the provider's row, and read it in the wire.

    Attributes:
        output_limit_field: The Chat Completions field in which `max_tokens` is sent.
        call_id_pattern: The tool call ids that its Chat Completions accepts, as a regular expression.
            Other ids are replaced. The default is generous, because Kimi reads a tool's name from the id.
        no_reasoning_with_tools: A model whose name contains one of these words can call tools on Chat
            Completions only when `reasoning_effort` is `"none"`.
        calls_need_reasoning: It rejects an earlier tool call that has no `reasoning_content`.
        base64_embeddings: It can send vectors as base64, which is a quarter of the size of JSON numbers.
        embedding_wire: The API through which it gives embeddings.
        dimensions_field: The field of OpenAI's embeddings API in which it takes `dimensions`.
        most_embedding_texts: How many texts go in one embedding request. OpenAI takes 2,048, but that many
            long vectors would pass the limit on a reply's size.
        gets_account_headers: It may be sent the organization, project and custom headers that its wire's SDK
            reads from the environment.
        caching: The rules of its prompt cache, for each family of models. The first that fits is used.
        tpm_counts_output_limit: A request counts for at least its `max_tokens` against a limit of tokens.
        tpm_counts_cache_reads: Tokens that are read from the cache count against that limit.
        file_types: The media types of the files that it takes, or how they begin. Text files go anywhere.
        fetches_files: It fetches a file that is given by its URL.
        most_file_bytes: The limit on the files of one request, before base64 makes them a third larger.
        provider_tools: The names of the `ProviderTool`s that it runs.
        lacks: What it is known to reject: params, optional fields, and the other names in `refusals.py`.
        ignores_tool_choice: It ignores `tool_choice`, so the choice is made in words.
        drops_references: It drops each `$ref` from a tool's parameters.
        hides_output_schema: It makes a reply fit the output's schema, but never shows that to the model.
        longest_reply: The most tokens that a model writes when the user has set no limit.
        seed_field: The Chat Completions field in which `seed` is sent.
        logprobs_value: What its Chat Completions takes in the field `logprobs`.
        no_logprobs_with_reasoning: A regular expression for the models that give logprobs only when
            `reasoning_effort` is `"none"`.
        takes_names: Its Chat Completions has a field for a speaker's name. If not, the name goes in the text.
        reports_cost: The `cost` in a reply's usage is what it charged, in dollars.
    """

    output_limit_field: str = "max_tokens"
    call_id_pattern: str = r"[!-~]{1,256}"
    no_reasoning_with_tools: tuple[str, ...] = ()
    calls_need_reasoning: bool = False
    base64_embeddings: bool = False
    embedding_wire: Literal["openai", "gemini", "ollama"] = "openai"
    dimensions_field: str = "dimensions"
    most_embedding_texts: int = 1024
    gets_account_headers: bool = False
    caching: tuple[CacheRules, ...] = (AUTOMATIC,)
    tpm_counts_output_limit: bool = False
    tpm_counts_cache_reads: bool = True
    file_types: tuple[str, ...] = ()
    fetches_files: bool = False
    most_file_bytes: int = 50 * 10**6
    provider_tools: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    ignores_tool_choice: bool = False
    drops_references: bool = False
    hides_output_schema: bool = False
    longest_reply: int = 128_000
    seed_field: str = "seed"
    logprobs_value: int = True
    no_logprobs_with_reasoning: str = ""
    takes_names: bool = True
    reports_cost: bool = False
