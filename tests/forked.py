"""Runs a Python program in a process of its own, without the second or two that importing the SDKs takes.

One interpreter imports them and waits. Each program runs in a fork of it, with its own session, variables,
folder, input and output, and ends as any program does. espy itself is not loaded before the fork.
A test of what a program imports needs a fresh interpreter instead.
"""

import atexit
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import ExitStack, suppress

CAN_FORK = sys.platform == "linux"  # Elsewhere, forking is missing or not safe.
ADDRESS = "ESPY_TEST_FORKS"
STREAMS = ("stdin", "stdout", "stderr")
PRELOADED = (
    "anthropic",
    "anyio._backends._asyncio",
    "anyio._backends._trio",
    "filelock",
    "genai_prices.data",
    "httpcore2",
    "httpx",
    "mcp.server",
    "openai",
    "rich.console",
    "rich.progress",
    "temporalio.worker",
    "yaml",
)
_starting = threading.Lock()


def start_python(*arguments, **options):
    """Like `subprocess.Popen` of `python -W error` with a file, `-c` or `-m`, for text, in a new session."""
    arguments = list(map(str, arguments))
    if CAN_FORK:
        return Fork(arguments, **options)
    command = [sys.executable, "-W", "error", *arguments]
    return subprocess.Popen(command, text=True, start_new_session=True, **options)


def run_python(*arguments, input="", **options):
    """Like `subprocess.run` of `python -W error` with a file, `-c` or `-m`. It captures the output."""
    with ExitStack() as stack:
        files = {name: stack.enter_context(tempfile.TemporaryFile("w+")) for name in STREAMS}
        files["stdin"].write(input)
        files["stdin"].seek(0)
        with start_python(*arguments, **files, **options) as process:
            process.wait()
        for file in files.values():
            file.seek(0)
        stdout, stderr = (files[name].read() for name in STREAMS[1:])
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


class Fork:
    """As much of `Popen` as the tests use. A stream is a file, `PIPE`, or else this process's own."""

    def __init__(self, arguments, *, cwd=".", env=None, **streams):
        self.args = arguments
        self.returncode = None
        self.stdin = self.stdout = self.stderr = None
        job = {"arguments": arguments, "cwd": os.path.abspath(cwd)}
        job["env"] = dict(os.environ if env is None else env)
        self._channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.connect(share_a_parent())
        with ExitStack() as ends:
            numbers = [self._connect(name, streams.pop(name, None), ends) for name in STREAMS]
            assert not streams, f"A fork has no such option: {streams}"
            socket.send_fds(self._channel, [json.dumps(job).encode()], numbers)
        self.pid = int(self._channel.recv(20))

    def _connect(self, name, stream, ends):
        """The descriptor that the fork gets as this stream."""
        if stream != subprocess.PIPE:
            return STREAMS.index(name) if stream is None else stream.fileno()
        reading, writing = os.pipe()
        ours, theirs, mode = (writing, reading, "w") if name == "stdin" else (reading, writing, "r")
        setattr(self, name, os.fdopen(ours, mode))
        ends.callback(os.close, theirs)
        return theirs

    def wait(self, timeout=None):
        if self.returncode is None:
            ended = select.poll()
            ended.register(self._channel, select.POLLIN)
            if not ended.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._channel:
                self.returncode = int(self._channel.recv(20))
        return self.returncode

    def communicate(self, input=""):
        """Both outputs must be pipes, and `input` must fit in one."""
        if self.stdin:
            with suppress(BrokenPipeError), self.stdin:
                self.stdin.write(input)
        errors = []
        reader = threading.Thread(target=lambda: errors.append(self.stderr.read()), daemon=True)
        reader.start()
        output = self.stdout.read()
        reader.join()
        self.wait()
        return output, errors[0]

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:  # The test may have timed out, and its program must not hold up the next.
            self.kill()
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            pipe.close()
        self.wait()


def share_a_parent():
    """The address of the waiting interpreter. Processes that start after this call use the same one."""
    with _starting:
        if ADDRESS not in os.environ and CAN_FORK:
            folder = tempfile.TemporaryDirectory(prefix="espy-forks-")
            address = os.path.join(folder.name, "jobs")
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as jobs:
                jobs.bind(address)
                jobs.listen()
                command = [sys.executable, "-P", __file__, str(jobs.fileno())]
                options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
                parent = subprocess.Popen(command, pass_fds=[jobs.fileno()], **options)
            atexit.register(folder.cleanup)
            atexit.register(parent.communicate)  # It ends when its stdin closes.
            os.environ[ADDRESS] = address
    return os.environ.get(ADDRESS)


def _wait_for_a_job(jobs):
    """Fork for each job. This returns only in the fork."""
    while 0 not in select.select([0, jobs], [], [])[0]:
        with jobs.accept()[0] as channel:
            message, streams, *_ = socket.recv_fds(channel, 2**20, len(STREAMS))
            if not message:
                continue
            for name in PRELOADED:  # Not before the first job, as a run of a few tests may have none.
                with suppress(ImportError):  # A program that needs it will say so.
                    importlib.import_module(name)
            gc.freeze()  # The collector would otherwise go through every module again in each fork.
            if os.fork() == 0:
                jobs.close()
                _fork_and_watch(channel.detach(), streams)
                return json.loads(message)
        for each in streams:
            os.close(each)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # The watchers of earlier jobs.
                pass
    os._exit(0)


def _fork_and_watch(channel, streams):
    """Report a new fork's id, and then its status. This returns only in that fork, which has the streams."""
    child = os.fork()
    if child == 0:
        os.close(channel)
        os.setsid()
    for number, each in enumerate(streams):
        if child == 0:
            os.dup2(each, number)
        os.close(each)
    if child == 0:
        return
    try:
        os.write(channel, b"%d" % child)
        # It stays a zombie until the test has heard, so that a late signal cannot reach another process.
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.write(channel, b"%d" % (ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)))
        os.read(channel, 1)
    finally:
        os.waitpid(child, 0)
        os._exit(0)


def _open_streams():
    """Do as Python does when it starts, and take a terminal on stdin for this session's own."""
    if os.isatty(0):
        os.close(os.open(os.ttyname(0), os.O_RDWR))
    for number, name in enumerate(STREAMS):
        old = getattr(sys, name)
        raw = open(number, "wb" if number else "rb", closefd=False)  # noqa: SIM115
        new = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", name == "stderr" or raw.isatty())
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _run(arguments, cwd, env):
    _open_streams()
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


def _leave_the_sdks_alone(kept=[]):  # noqa: B006
    """Hide their thousands of modules from Python's shutdown, which takes longer than most programs."""
    sdks = ("anthropic.", "genai_prices.", "mcp.", "mcp_types.", "openai.", "temporalio.")
    names = [name for name in sys.modules if name.startswith(sdks)]
    kept += map(sys.modules.pop, names)
    kept.append(kept)  # The cycle outlives this module.


if __name__ == "__main__":
    atexit.register(_leave_the_sdks_alone)
    gc.disable()
    job = _wait_for_a_job(socket.socket(fileno=int(sys.argv[1])))
    gc.enable()
    _run(**job)
