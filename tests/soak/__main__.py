"""`python -m tests.soak FIRST LAST` kills, cancels and resumes the scenario for those seeds.

It prints each of the README's promises that broke, and a count of what happened. Its status is 1
if any broke.
"""

import http.server
import json
import logging
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import anyio

from tests.soak.scenario import CANCELLED, ORDERS, SECRET, Life, Plan

EFFECTS = [f"ran {tool} {order}" for tool in ("charge", "ship", "refund") for order in ORDERS]


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        body = json.dumps({"error": {"message": f"No luck for {self.headers['authorization']}"}}).encode()
        self.send_response(500)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def in_child(work):
    sys.stdout.flush()
    child = os.fork()
    if child:
        return child
    try:
        work()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def survive(seed, plan, folder, server_url):
    """Run lives until one reaches its end. Returns how the others ended, and the last status."""
    chance = random.Random(f"kills {seed}")
    ends = Counter()
    while True:
        fuse = chance.randint(1, 200 + 100 * ends.total()) if ends.total() < 6 else -1
        life = Life(plan, folder, random.Random(chance.random()), fuse, server_url)
        backend = chance.choice(["asyncio", "trio"])
        child = in_child(lambda life=life, backend=backend: anyio.run(life.live, backend=backend))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (-signal.SIGKILL, CANCELLED):
            return ends, status
        ends[f"cancels on {backend}" if status == CANCELLED else "kills"] += 1


def broken_promises(plan, folder, interruptions, log):
    stored = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    yield from (f"the key is in {path.name}" for path, data in stored.items() if SECRET.encode() in data)
    yield from (f"{effect} {log[effect]} times" for effect in EFFECTS if log[effect] > 1)
    yield from (line for line in log if line.startswith(("overspent", "locked", "leaked", "diverged")))
    if log["desk paid"] > 1:
        yield "the desk paid twice"
    if not plan.changes or plan.driver == "batch":
        # A run that has changed pays for its new requests as well, and may stop.
        if log["answered"] > plan.requests:
            yield f"{log['answered']} requests were answered under a budget of {plan.requests}"
        # A failed call is tried again, which can change the order in which forks get a shared agent.
        if not (plan.driver == "shared" and plan.failures):
            yield from (line for line in log if line.startswith("stopped"))
        if b"ReplayError" in stored.get(folder / "rows.jsonl", b""):
            yield "an item stopped with a ReplayError"
    if not (plan.failures or any(line.startswith(("exhausted", "stopped")) for line in log)):
        # Only a call that was interrupted may be missing, and each order has one in flight at a time.
        missing = [effect for effect in EFFECTS if not log[effect]]
        if len(missing) > interruptions * len(ORDERS):
            yield f"never {missing}"


def main(first, last):
    warnings.simplefilter("ignore")
    logging.disable()  # The scenario makes tools fail on purpose.
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing)
    server.handle_error = lambda *_: None  # Its clients are killed in the middle of requests.
    server_process = in_child(server.serve_forever)
    totals = Counter()
    try:
        for seed in range(first, last + 1):
            plan = Plan.draw(seed)
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                (folder / "log").touch()
                ends, status = survive(seed, plan, folder, f"http://127.0.0.1:{server.server_port}/v1")
                log = Counter((folder / "log").read_text().splitlines())
                problems = [*broken_promises(plan, folder, ends.total(), log)]
            if status:
                problems.append(f"it ended with status {status}")
            for problem in problems:
                print(f"seed {seed}: {problem}\n  {plan}", flush=True)
            totals.update(ends, runs=1, effects=sum(log[effect] for effect in EFFECTS))
            totals.update({line: count for line, count in log.items() if line.startswith(("tenant", "desk"))})
            totals.update(
                exhausted=log["exhausted"],
                stopped=sum(line.startswith("stopped") for line in log),
                broken=len(problems),
            )
    finally:
        os.kill(server_process, signal.SIGKILL)
        server.server_close()
    print(json.dumps(totals))
    return 1 if totals["broken"] else 0


def import_once_for_all_children():
    import filelock  # noqa: F401
    import openai  # noqa: F401
    import trio  # noqa: F401

    import espy.providers.session
    import espy.providers.wires.chat

    assert espy.tool(lambda: None).schema
    for backend in ("asyncio", "trio"):
        anyio.run(anyio.sleep, 0, backend=backend)


if __name__ == "__main__":
    import_once_for_all_children()
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
