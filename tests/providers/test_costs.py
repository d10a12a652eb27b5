"""A reply costs what genai-prices says of all that it reports."""

import genai_prices
import pytest

from espy import Agent, Budget
from espy.flows import fan_out
from tests.loopback import Reply
from tests.providers.driving import HI


def from_gemini(read, written, queries=(), **details):
    candidate = {"content": {"parts": [{"text": "ok"}]}, "finishReason": "STOP"}
    candidate["groundingMetadata"] = {"webSearchQueries": list(queries)}
    counts = {name: [{"modality": kind, "tokenCount": n}] for name, (kind, n) in details.items()}
    counts |= {"promptTokenCount": read, "candidatesTokenCount": written}
    return {"candidates": [candidate], "usageMetadata": counts}


STEPS = [{"type": "compaction", "input_tokens": 50_000, "output_tokens": 90}, {"type": "message"}]
COMPACTED = {
    "content": [{"type": "text", "text": "ok"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 300, "output_tokens": 10, "iterations": STEPS},
}


@pytest.mark.parametrize(
    ("spec", "body", "counts", "extras"),
    [
        (
            "gemini:gemini-3-flash-preview",
            from_gemini(9000, 10, promptTokensDetails=("AUDIO", 8000)),
            (9000, 10),
            {"input_audio_tokens": 8000},
        ),
        (
            "gemini:gemini-2.5-flash-image",
            from_gemini(10, 1300, candidatesTokensDetails=("IMAGE", 1290)),
            (10, 1300),
            {"output_image_tokens": 1290},
        ),
        ("gemini:gemini-2.5-flash", from_gemini(10, 10, "abc"), (10, 10), {"web_searches": 1}),
        ("gemini:gemini-3-flash-preview", from_gemini(10, 10, "abc"), (10, 10), {"web_searches": 3}),
        ("anthropic:claude-sonnet-4-6", COMPACTED, (50_300, 100), {}),
    ],
    ids=["sound", "a picture", "searches by the prompt", "searches one by one", "a compaction"],
)
async def test_the_cost_covers_all_that_the_reply_reports(server, spec, body, counts, extras):
    server.json(body)
    usage = (await server.model(spec).complete(HI)).usage
    provider, _, name = spec.replace("gemini:", "google:").partition(":")
    used = genai_prices.Usage(input_tokens=counts[0], output_tokens=counts[1], **extras)
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (1, *counts)
    assert usage.cost == pytest.approx(
        float(genai_prices.calc_price(used, name, provider_id=provider).total_price)
    )


async def test_staggering_counts_the_same_on_a_server_whose_streams_have_no_usage(server):
    server.respond = lambda request: Reply("ok", usage=None if request.stream else (5000, 5))
    agent = Agent("word " * 5000, server.model(), budget=Budget(tokens=10_000_000))
    await fan_out(agent, Agent.ask, list("abcd"))
    assert agent.usage.total_tokens == agent.budget.spent.total_tokens == 4 * 5005
