import gc
import os
import signal
import sys

import hypothesis  # noqa: F401  Importing it makes trio shuffle its tasks.
import pytest
from trio._core._run import _r as trio_random

from tests import rounds
from tests.data import SHARED
from tests.forked import share_a_parent

# Container images often turn the bytecode cache off. Every process that a test starts would then compile
# espy and the SDKs again, which takes several times as long as the test.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest_plugins = ["tests.loopback", "tests.scheduling"]


def pytest_configure(config):
    rounds.soaking = "not soak" not in config.option.markexpr
    # A shell's background job ignores Ctrl-C, and so would every process that the tests press it in.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(50_000, 50)
    share_a_parent()


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # The modules and the tests are never garbage, so later collections can skip them.


@pytest.fixture(autouse=True)
def _seeded_task_order(request):
    """Trio runs a test's tasks in the same order alone and in the suite. `TEST_SEED` picks another."""
    trio_random.seed(f"{os.environ.get('TEST_SEED', '0')} {request.node.name}")


@pytest.fixture(scope="session", autouse=True)
def _own_data_folder(tmp_path_factory):
    """No test writes to the user's own store of workspaces."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return SHARED
