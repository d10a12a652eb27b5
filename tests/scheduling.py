"""How the tests are shared out between xdist's workers."""

import os

import pytest
from xdist.scheduler import LoadGroupScheduling

# The longest groups go first, so that no worker is left alone with one at the end.
FIRST = ("@real_model", "@temporal", "@page", "tests/soak/")


class ByGroupOrFile(LoadGroupScheduling):
    """Keeps a file on one worker, which alone then pays for the file's fixtures and late imports.

    xdist also counts through all of a worker's scopes after each test, which is slow with a scope for each.
    """

    def _split_scope(self, nodeid):
        group = super()._split_scope(nodeid)
        return nodeid.partition("::")[0] if group == nodeid else group


def pytest_xdist_make_scheduler(config, log):
    return ByGroupOrFile(config, log) if config.getvalue("dist") == "loadgroup" else None


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since a worker spends much of its time waiting."""
    count = yield
    return count if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else count + 1


@pytest.hookimpl(trylast=True)  # After xdist has put each test's group in its id.
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [name not in item.nodeid for name in FIRST])
