"""One caller's mistake costs only that call, on a model that others share."""

import attrs
import pytest

from espy import Agent, EmbeddingModel, ProviderError
from tests.providers.test_refusals import BERGEN, Town, refusing

pytestmark = pytest.mark.filterwarnings("ignore:.*temperature")


@attrs.frozen
class Odd:
    name: str
    odd: str = ""


async def test_a_refused_value_does_not_take_the_param_from_other_callers(server):
    refusing(server, lambda body: body.get("temperature") == 1.9 and "Unsupported value: 'temperature'")
    model = server.model()
    await Agent(None, model).ask("Hi", params={"temperature": 1.9})
    await Agent(None, model).ask("Hi", params={"temperature": 0.2})
    await Agent(None, model).ask("Hi", params={"temperature": 1.9})
    assert [each.body.get("temperature") for each in server.requests] == [1.9, None, 0.2, None]


async def test_a_refused_schema_does_not_loosen_other_callers_schemas(server):
    def complain(body):
        schema = body["response_format"]["json_schema"]
        return schema.get("strict") and "odd" in str(schema) and "Invalid schema for response_format"

    refusing(server, complain, BERGEN)
    model = server.model()
    assert await Agent(None, model).ask("Hi", output=Odd) == Odd("Bergen")
    await Agent(None, model).ask("Hi", output=Town)
    assert server.requests[-1].body["response_format"]["json_schema"]["strict"]


async def test_a_change_that_did_not_help_is_forgotten(server):
    refusing(server, lambda body: "bad" in str(body["messages"]) and "Unsupported parameter: 'temperature'")
    model = server.model(temperature=0.2)
    with pytest.raises(ProviderError):
        await Agent(None, model).ask("bad")
    await Agent(None, model).ask("good")
    assert [each.body.get("temperature") for each in server.requests] == [0.2, None, 0.2]


async def test_one_callers_long_texts_do_not_split_anothers_short_ones(server):
    embedder = EmbeddingModel("openai:test", base_url=server.url)
    server.error(400, "Too many tokens per request.")
    assert len(await embedder.embed(["long " * 100] * 4)) == 4
    await embedder.embed(["short"] * 4)
    assert [len(each.body["input"]) for each in server.requests] == [4, 2, 2, 4]
