"""Client CPU against other agent libraries, with ../shared/peerbench. Its README sets up the peers."""

import os
import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).resolve().parents[2] / "shared/peerbench/run.py"
DRIVERS = ["espy", "sdk_tuned_anyio", "agno", "openai_agents", "langchain", "pydantic_ai"]
WORKLOADS = ["cold", "turn", "hist2000", "burst", "paced", "tools", "construct"]

if __name__ == "__main__":
    peers = Path(os.environ.get("PEERBENCH_VENV") or Path.home() / ".cache/espy-bars/peers")
    if not (RUN.exists() and peers.exists()):
        print("Skipped: this needs ../shared/peerbench, and the peers' environment that its README sets up.")
        sys.exit()
    for workloads, samples in ((WORKLOADS, "7"), (["fanout"], "3")):  # A peer's fan-out takes up to 20 s.
        command = [sys.executable, RUN, "-d", *DRIVERS, "-w", *workloads, "-n", samples, *sys.argv[1:]]
        subprocess.run(command, env=os.environ | {"PEERBENCH_VENV_ESPY": sys.prefix}, check=True)
