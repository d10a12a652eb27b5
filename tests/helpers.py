"""Small pieces that the engine's tests share."""

import json
import subprocess

import anyio

from espy import Agent
from espy.testing import ScriptedModel


def scripted(*replies, **options):
    return Agent(None, ScriptedModel(replies), **options)


def echoing(**options):
    """An agent that answers `x` with `re x`."""
    return Agent(None, ScriptedModel(lambda messages: f"re {messages[-1].text}"), **options)


def silent(**options):
    """An agent whose model never answers."""

    async def never(messages):
        await anyio.sleep_forever()

    return Agent(None, ScriptedModel(never), **options)


def edited(**args):
    """What comes before the result of a call that was approved with these arguments."""
    return f"[The person who approved this call changed its arguments. It ran with: {json.dumps(args)}]\n"


def texts(agent):
    return [message.text for message in agent.messages]


def bytes_in(folder):
    """All the files of a folder. Another process reads them, since closing a file drops SQLite's locks."""
    return subprocess.run(["cat", *folder.iterdir()], capture_output=True, check=True).stdout
