"""Code that is refined until its tests pass: each failure goes back to the model as feedback.

This runs code that a model wrote, with your own rights. A separate process is no sandbox, so use a
container for a model or a prompt that you do not trust.
"""

import re
import subprocess
import sys
import tempfile

import anyio

from espy import Agent, Note, default_model
from espy.flows import Refine, RejectedError

TASK = "Write a Python function `initials(name)` that gives 'A.L.' for 'Ada Lovelace', and so for any name."
TESTS = """
for name, expected in [("Ada Lovelace", "A.L."), ("alan m turing", "A.M.T."), ("", "")]:
    assert initials(name) == expected, f"initials({name!r}) gave {initials(name)!r}, not {expected!r}"
"""


def code_in(reply: str) -> str:
    block = re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)
    return block[1] if block else reply


async def run_tests(fork: Agent, reply: str) -> str | None:
    """`None` if the tests pass. Otherwise, what went wrong."""
    # The empty environment keeps your API keys from the code.
    with tempfile.TemporaryDirectory() as folder, anyio.move_on_after(20):
        command = [sys.executable, "-I", "-c", code_in(reply) + TESTS]
        done = await anyio.run_process(command, stdin=subprocess.DEVNULL, cwd=folder, env={}, check=False)
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"The tests failed: {reason}\nFix the function." if done.returncode else None
    return "The tests did not end within 20 seconds. Fix the function."


def show_tries(note: Note) -> None:
    if note.name == "refine":
        for number, each in enumerate(note.data["tries"], 1):
            print(
                f"try {number}:", (each["error"] or each["feedback"] or "The tests passed.").splitlines()[0]
            )


agent = Agent("Reply with one Python code block and nothing else.", default_model())
agent.on(Note, show_tries)
try:
    print(code_in(anyio.run(agent.do_action, Refine(run_tests, rounds=4), TASK)))
except RejectedError as error:
    print(f"No try passed. The last one was:\n{code_in(error.result)}")
