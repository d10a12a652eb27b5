import functools
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tests.helpers import scripted
from tests.state.helpers import call


@functools.cache
def has_sandbox():
    probe = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]
    return bool(shutil.which("bwrap")) and not subprocess.run(probe, capture_output=True).returncode


needs_sandbox = pytest.mark.skipif(not has_sandbox(), reason="needs bubblewrap, with user namespaces")


def unconfined(copy, root, command):
    """A sandbox function. It gets a plain copy, as Docker would."""
    return ["/bin/sh", "-c", 'cd "$0" && eval "$1"', copy, command]


def fill(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def contents(folder):
    """Each path, with its bytes and whether it can be run, or its link's target."""
    found = {}
    for path in Path(folder).rglob("*"):
        mode = path.lstat().st_mode
        name = path.relative_to(folder).as_posix()
        if stat.S_ISLNK(mode):
            found[name] = os.readlink(path)
        else:
            found[name] = None if stat.S_ISDIR(mode) else (path.read_bytes(), bool(mode & stat.S_IXUSR))
    return found


async def use(agent, name, **args):
    """What the model is told of one call."""
    [result] = await agent.run_tools([call(name, **args)])
    return result.text


def agent_of(project, *replies, **options):
    return scripted(*replies, tools=[project], **options)


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if word.encode() in path.read_bytes():
                found.append(path.parent.name)
        except OSError:
            pass
    return found
