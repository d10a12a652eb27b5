import importlib.util
import os
import shutil

import pytest

from tests.temporal.dev_server import dev_server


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
    if shutil.which("temporal") is None:
        pytest.skip("needs the `temporal` program on PATH (conda-forge's temporalio-cli)")
    log = tmp_path_factory.mktemp("temporal") / "server.log"
    with dev_server(log, "--namespace", "other") as address:
        yield address
