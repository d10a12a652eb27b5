"""Runs a Python program in a process of its own, without the second or two that importing the SDKs takes.

One interpreter imports them and waits. Each program runs in a fork of it, with its own variables, folder,
input and output, and ends as any program does. espy itself is not loaded before the fork.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")


def run_python(*arguments, input="", cwd=".", env=None):
    """Like `subprocess.run` of `python -W error` with a file, `-c` or `-m`. It captures the output."""
    arguments = list(map(str, arguments))
    env = dict(os.environ if env is None else env)
    if sys.platform != "linux":  # Elsewhere, forking is missing or not safe.
        command = [sys.executable, "-W", "error", *arguments]
        return subprocess.run(command, input=input, cwd=cwd, env=env, capture_output=True, text=True)
    parent = _parent()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in zip(STREAMS, (input, "", ""), strict=True):
            Path(folder, name).write_text(text)
        job = {"arguments": arguments, "cwd": os.path.abspath(cwd), "env": env, "streams": folder}
        try:
            print(json.dumps(job), file=parent.stdin, flush=True)
            status = int(parent.stdout.readline())
        except BaseException:  # The test has timed out, and its program must not hold up the next.
            _stop(parent)
            _parent.cache_clear()
            raise
        stdout, stderr = (Path(folder, name).read_text() for name in STREAMS[1:])
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


@cache
def _parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent = subprocess.Popen([sys.executable, "-P", __file__], text=True, start_new_session=True, **pipes)
    atexit.register(_stop, parent)
    return parent


def _stop(parent):
    if parent.returncode is None:
        with parent, suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)


def _wait_for_a_job():
    """Fork for each job. This returns only in the fork."""
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _run(arguments, cwd, env, streams):
    for number, name in enumerate(STREAMS):
        with open(Path(streams, name), "a" if number else "r") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    warnings.simplefilter("error")
    first, *rest = arguments
    sys.argv = rest if first in ("-c", "-m") else arguments
    sys.path.insert(0, cwd if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first)))
    if first == "-c":
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    import anthropic  # noqa: F401
    import genai_prices.data  # noqa: F401
    import httpcore2  # noqa: F401
    import httpx  # noqa: F401
    import openai  # noqa: F401
    import rich.console  # noqa: F401

    gc.freeze()  # The collector would otherwise go through all of that again in each fork.
    _run(**_wait_for_a_job())
