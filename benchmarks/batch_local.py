"""The memory and CPU time of `espy batch` on a loopback model, against peerbench's `turn`.

Usage: python benchmarks/batch_local.py [ITEMS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from _mock import PEERBENCH, mock_server

ESPY = [sys.executable, "-c", "import sys, espy.cli; sys.exit(espy.cli.main())"]
TARGET = 2.0
FLOW = "async def solve(agent, item):\n    return await agent.ask(item)\n"


@contextmanager
def running(*command: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def workspace(model: str) -> Iterator[dict]:
    """The options for an `espy` process whose folder has flow.py, and whose model is peerbench's mock."""
    with (
        mock_server() as root,
        tempfile.TemporaryDirectory() as folder,
    ):
        url = f"{root}/v1"
        Path(folder, "flow.py").write_text(FLOW)
        env = {"ESPY_MODEL": f"openai-chat:{model}", "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        yield {"cwd": Path(folder), "env": os.environ | env, "stderr": subprocess.DEVNULL}


def batch(items: int, options: dict, *flags: object) -> tuple[float, float, float]:
    """Run a job, check its rows, and return its whole process's CPU seconds, wall seconds and peak MB."""
    source, output = options["cwd"] / "in.jsonl", options["cwd"] / f"{os.urandom(4).hex()}.jsonl"
    with source.open("w") as file:
        file.writelines(json.dumps(f"Question {n}: " + "word " * 58) + "\n" for n in range(items))
    began = time.perf_counter()
    with running(*ESPY, "batch", "flow.py:solve", source, "-o", output, *flags, **options) as process:
        _, status, used = os.wait4(process.pid, 0)
    wall = time.perf_counter() - began
    with output.open() as file:
        good = sum(
            row["index"] == n and row["result"] == "seen 0" for n, row in enumerate(map(json.loads, file))
        )
    assert (status, good) == (0, items)
    return (
        used.ru_utime + used.ru_stime,
        wall,
        used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )


def turn() -> float:
    """The CPU milliseconds of peerbench's `turn`."""
    with mock_server() as url:
        command = [sys.executable, PEERBENCH / "worker.py", "espy", "turn", url]
        return statistics.median(json.loads(subprocess.check_output(command))["cpu"] for _ in range(5))


def main() -> None:
    items, before = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000, turn()
    with workspace("plain") as options:
        for size in (items // 10, items):
            cpu, wall, peak = batch(size, options)
            each = cpu * 1000 / size
            print(
                f"{size:>9,} items: {cpu:6.1f} s CPU, {wall:6.1f} s wall, {each:.2f} ms each, {peak:.1f} MB"
            )
    after = turn()
    print(f"peerbench's turn: {before:.2f} ms before, {after:.2f} ms after")
    print(f"An item, start-up included, costs {each * 2 / (before + after):.2f} turns (target: {TARGET}).")


if __name__ == "__main__":
    main()
