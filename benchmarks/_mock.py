"""Starts peerbench's loopback server, for each benchmark that calls it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PEERBENCH = Path(__file__).resolve().parent / "peerbench"


@contextmanager
def mock_server(pem: Path | None = None) -> Iterator[str]:
    """Run the mock, and give its URL."""
    command = [sys.executable, PEERBENCH / "server.py", *([pem] if pem else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"{'https' if pem else 'http'}://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()
