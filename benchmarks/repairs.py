"""One attempt at a small repair against the best of four, on the real local model, compared by `espy eval`.

It takes about four minutes, and needs bubblewrap.
"""

import json
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

HERE = Path(__file__).with_suffix("")


def source(signature, purpose, body):
    return f'def {signature}:\n    """{purpose}"""\n{textwrap.indent(body, "    ")}\n'


def passes(code, tests):
    try:
        exec(code + tests, {})
    except Exception:
        return False
    return True


def item_of(signature, purpose, body, mend, arguments):
    mended = {}
    exec(source(signature, purpose, body.replace(*mend)), mended)
    calls = [f"{signature.partition('(')[0]}({each})" for each in arguments]
    tests = [f"assert {call} == {eval(call, mended)!r}\n" for call in calls]
    item = {
        "code": source(signature, purpose, body),
        "seen": "".join(tests[:2]),
        "unseen": "".join(tests[2:]),
    }
    assert not (passes(item["code"], item["seen"]) or passes(item["code"], item["unseen"])), signature
    return item


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        items = Path(folder, "items.jsonl")
        tasks = runpy.run_path(HERE / "tasks.py")["TASKS"]
        items.write_text("".join(f"{json.dumps(item_of(*task))}\n" for task in tasks))
        flows = HERE / "flows.py"
        command = [
            "eval",
            f"{flows}:one_attempt",
            f"{flows}:best_of_four",
            items,
            "--agent",
            f"{flows}:agent",
        ]
        command += [
            "--score",
            f"{flows}:passes_unseen_tests",
            "--concurrency",
            "2",
            "-o",
            Path(folder, "runs"),
        ]
        sys.exit(subprocess.run([sys.executable, "-m", "espy", *command]).returncode)
