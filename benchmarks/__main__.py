"""Runs every benchmark, or the named ones: `python -m benchmarks [NAME ...]`."""

import subprocess
import sys
from pathlib import Path

scripts = {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}
if unknown := set(sys.argv[1:]) - scripts.keys():
    sys.exit(f"No benchmark is called {', '.join(sorted(unknown))}. There are: {', '.join(scripts)}.")
failed = []
for name in sys.argv[1:] or scripts:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, scripts[name]]).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
