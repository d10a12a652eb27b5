import json

import anthropic
import anyio
import httpx2
import openai

from espy import CompletionModel
from tests.loopback import KEY
from tests.providers.driving import HI

NAMES = {"openai-chat": "chat", "openai": "responses", "anthropic": "anthropic"}


class Canned:
    """A model whose reads from the network are exactly the given blocks."""

    def __init__(self, wire):
        sdk = anthropic.AsyncAnthropic if wire == "anthropic" else openai.AsyncOpenAI
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self.respond))
        self.model = CompletionModel(
            f"{wire}:m", client=sdk(base_url="http://mock.invalid", api_key=KEY, http_client=http)
        )

    def respond(self, request):
        self.sent = json.loads(request.content)
        return httpx2.Response(200, headers={"content-type": self.kind}, stream=Blocks(self.blocks))

    def answer(self, blocks, kind="text/event-stream", request=HI):
        async def read():
            return [each async for each in self.model.stream(request)]

        self.blocks, self.kind = blocks, kind
        return anyio.run(read)


class Blocks(httpx2.AsyncByteStream):
    def __init__(self, blocks):
        self.blocks = blocks

    async def __aiter__(self):
        for block in self.blocks:
            yield block
