import importlib.util
import os
import shutil
import socket
import subprocess

import pytest

from tests.batch.jobs import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Temporal's SDK runs on nothing else.


@pytest.fixture(autouse=True)
def sdk(monkeypatch, tmp_path):
    """The SDK, with none of the developer's own settings."""
    if importlib.util.find_spec("temporalio") is None:
        pytest.skip("needs the `temporal` extra")
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (config := tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(config))


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """A real Temporal dev server, which also has the namespace `other`."""
    if (program := shutil.which("temporal")) is None:
        pytest.skip("needs the `temporal` program on PATH (conda-forge's temporalio-cli)")
    port, log = free_port(), tmp_path_factory.mktemp("temporal") / "server.log"
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen([*command, "--namespace", "other"], stdout=file, stderr=file, env=env) as server,
    ):
        try:
            wait_until(lambda: f":{port}" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
