"""A made-up task, and models that behave on it in known ways."""

import json
import random

import attrs
import pytest

from espy.testing import ScriptedModel

TOPICS = {
    "fruit": ["apple", "pear", "plum", "mango"],
    "tool": ["hammer", "chisel", "wrench", "pliers"],
    "bird": ["heron", "finch", "swift", "raven"],
}
LABEL_OF = {word: label for label, words in TOPICS.items() for word in words}


def labelled(count=120):
    """Items whose label follows from their first word."""
    words = list(LABEL_OF)
    chosen = [words[n % len(words)] for n in range(count)]
    return [{"text": f"{word} n{n}", "label": LABEL_OF[word]} for n, word in enumerate(chosen)]


def unlike(count=120):
    """Such items with no word in common, so that the nearest examples don't give the label."""
    return [{**item, "text": item["text"].replace(" n", "")} for item in labelled(count)]


def label_of(prompt):
    return LABEL_OF.get(prompt.split()[0].rstrip("0123456789"))


class Model(ScriptedModel):
    """A model whose reply is a function of the whole request. It wraps a typed answer as JSON."""

    def __init__(self, reply, **options):
        def script(_):
            request = self.requests[-1]
            said = reply(request)
            return json.dumps({"value": said}) if request.output and request.output.name == "value" else said

        super().__init__(script, **options)


def copying(request):
    """Right only when an example starts with the prompt's word."""
    *shown, asked = [message.text for message in request.messages]
    if any(text.split()[0] == asked.split()[0] for text in shown):
        return label_of(asked)
    return "tool" if request.output else "I cannot say."


def guessing(request):
    """Right on one prompt in three, whatever it is told."""
    return random.Random(request.messages[-1].text).choice(list(TOPICS))


def sums(count=20):
    return [{"question": f"{n} + {n}", "answer": 2 * n} for n in range(count)]


def adder(**options):
    """Adds rightly if it is asked with care, and otherwise only even numbers."""

    def reply(request):
        text = request.messages[-1].text
        number = int(text.split()[0])
        return f"It is {2 * number if 'carefully' in text or number % 2 == 0 else -1}."

    return Model(reply, **options)


async def plain(agent, item):
    return await agent.ask(item["question"])


async def careful(agent, item):
    return await agent.ask(f"{item['question']} carefully")


BOTH = {"plain": plain, "careful": careful}
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def figures(report):
    """Each flow's `Score`, but for its times."""
    return {name: attrs.evolve(each, seconds=None, slow_seconds=None) for name, each in report.items()}


def strict_judge():
    def grade(request):
        passed = "-1" not in json.loads(request.messages[0].text)["answer"]
        return json.dumps({"reason": "Sound." if passed else "Negative.", "passed": passed})

    return Model(grade, name="judge")
