import signal
from pathlib import Path

import pytest

pytest_plugins = ["tests.loopback"]

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that the tests press it in.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data, which lies beside the repository."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return SHARED
