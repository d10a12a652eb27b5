"""The tuned SDK over aiohttp, which parses HTTP in C and runs only on asyncio."""

from typing import Any

from fixtures import KEY, TIMEOUT
from openai import AsyncOpenAI, DefaultAioHttpClient

from .tuned import make_agent, make_history, run, stream

__all__ = ["connect", "make_agent", "make_history", "run", "stream"]


def connect(url: str, model: str) -> Any:
    http = DefaultAioHttpClient()
    return AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, timeout=TIMEOUT, http_client=http), model
