"""Starts a real Temporal dev server."""

import os
import socket
import subprocess
from contextlib import contextmanager

from tests.batch.jobs import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def dev_server(log, *flags):
    """Run the server with its output in the file `log`, and give its address."""
    port = free_port()
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen([*command, *flags], stdout=file, stderr=file, env=env) as server,
    ):
        try:
            wait_until(lambda: f":{port}" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
