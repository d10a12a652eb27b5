"""What a workspace's forks and attempts cost, beside `cp -a` of the same tree.

Usage: python benchmarks/workspaces.py [FOLDER]

The tree is FOLDER, or else Django's installed files, which it fetches with uv.
It needs a bubblewrap that has overlays.
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import anyio

from espy import Agent, ToolCall
from espy.testing import ScriptedModel
from espy.workspace import Workspace

ATTEMPTS = 64


def clocks():
    """The time on the wall, and the CPU time of this process and of those that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def since(began):
    return [1000 * (now - then) for now, then in zip(clocks(), began, strict=True)]


def medians(samples):
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def kibibytes(folder):
    return int(subprocess.run(["du", "-sk", folder], capture_output=True, check=True).stdout.split()[0])


def time_copy(tree, scratch):
    samples = []
    for _ in range(5):
        began = clocks()
        subprocess.run(["cp", "-a", tree, scratch / "copy"], check=True)
        samples.append(since(began))
        shutil.rmtree(scratch / "copy")
    return medians(samples)


async def attempt(agent, number):
    """An edit and a command that changes a file, as a model would make them."""
    edit = {"path": "note.txt", "old": "to do", "new": f"attempt {number}"}
    calls = [
        ToolCall("1", "edit_file", edit),
        ToolCall("2", "run_command", {"command": "cat note.txt > out.txt"}),
    ]
    results = await agent.fork(speculative=True).run_tools(calls)
    assert results[1].text == "Exit status 0." and not results[0].is_error, results


async def measure(tree, store):
    (tree / "note.txt").write_text("to do\n")
    (tree / ".gitignore").write_text("build/\n*.log\n")
    os.sync()  # Or the first overlay would wait while the tree is written out.
    project = Workspace(tree, store=store)
    figures = {}

    async def attempts(agent):
        began = clocks()
        await attempt(agent, 0)
        figures["first"] = since(began)
        os.sync()
        disk = kibibytes(store)
        samples = []
        for number in range(1, ATTEMPTS + 1):
            began = clocks()
            await attempt(agent, number)
            samples.append(since(began))
        figures["attempt"] = medians(samples)
        figures["disk"] = kibibytes(store) - disk

    agent = Agent(None, ScriptedModel([]), tools=[project])
    await agent.do_action(attempts)
    await project.write(agent, "note.txt", "changed\n")
    disk = kibibytes(store)
    pair = (Agent(None, ScriptedModel([]), tools=[len]), agent)
    figures["forks"] = [min(timeit.repeat(each.fork, number=1000, repeat=15)) * 1000 for each in pair]
    figures["fork disk"] = kibibytes(store) - disk
    return figures


def main(scratch):
    tree = scratch / "tree"
    if sys.argv[1:]:
        shutil.copytree(sys.argv[1], tree, symlinks=True)
    else:
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "--no-deps", "--link-mode=copy", "--target", tree, "django"],
            check=True,
        )
    for number in range(10):
        shutil.copytree(tree, scratch / "larger" / str(number), symlinks=True)
    os.sync()
    copy = time_copy(tree, scratch)
    size = kibibytes(tree)
    small = anyio.run(measure, tree, scratch / "store")
    large = anyio.run(measure, scratch / "larger", scratch / "larger-store")
    print(f"The tree has {sum(each.is_file() for each in tree.rglob('*')):,} files, and takes {size:,} KiB.")
    rows = {
        "`cp -a`": copy,
        "the first attempt, which reads the tree": small["first"],
        "a later attempt": small["attempt"],
        "a later attempt, at ten times the tree": large["attempt"],
    }
    print("| | ms | ms of CPU |\n| --- | --: | --: |")
    for name, (wall, cpu) in rows.items():
        print(f"| {name} | {wall:,.0f} | {cpu:,.0f} |")
    plain, with_files = small["forks"]
    print(f"{ATTEMPTS} attempts add {small['disk']:,} KiB.")
    print(f"A fork takes {with_files:.1f} µs and {small['fork disk']} KiB, and a plain one {plain:.1f} µs.")
    targets = {
        "an attempt's time": small["attempt"][0] <= copy[0] / 5,
        "the larger tree": large["attempt"][0] <= 2 * small["attempt"][0],
        "disk": small["disk"] < size and not small["fork disk"],
        "a fork's time": with_files <= 2 * plain,
    }
    missed = [name for name, is_met in targets.items() if not is_met]
    return f"A target was missed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
