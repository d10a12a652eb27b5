"""The rate of a job bound by latency, on one Temporal worker and on two.

Usage: python benchmarks/batch_temporal.py [ITEMS]
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

from batch_local import ESPY, batch, running, workspace

LATENCY_MS = 2000
SLOTS = 16


def main() -> None:
    if not shutil.which("temporal"):
        print("Skipped: this needs `temporal` on PATH.")
        return
    items = int(sys.argv[1]) if len(sys.argv) > 1 else 960
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags, rates = ("--temporal", f"127.0.0.1:{port}"), []
    with ExitStack() as stack:
        command = ("temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port)
        env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        server = stack.enter_context(
            running(*command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        )
        next(line for line in server.stdout if str(port).encode() in line)
        options = stack.enter_context(workspace(f"plain@{LATENCY_MS}"))
        for workers in (1, 2):
            stack.enter_context(
                running(*ESPY, "worker", "flow.py:solve", *flags, "--concurrency", SLOTS, **options)
            )
            batch(2 * SLOTS * workers, options, *flags)  # Until the new worker has loaded its SDK.
            cpu, wall, _ = batch(items, options, *flags)
            rates.append(items / wall)
            print(
                f"{workers} x {SLOTS} slots: {items:,} items in {wall:.1f} s, {rates[-1]:.1f}/s of an ideal "
                f"{workers * SLOTS * 1000 / LATENCY_MS:.1f}; the submitter used {cpu:.1f} s CPU"
            )
    print(f"A second worker multiplies the rate by {rates[1] / rates[0]:.2f}.")


if __name__ == "__main__":
    main()
