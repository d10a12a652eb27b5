from importlib.util import find_spec

import pytest

from tests.conversations.conftest import address, connect, store  # noqa: F401  They are fixtures.

# Without the extra these tests cannot be imported, and tests/installed.py checks what a user is told.
collect_ignore_glob = [] if find_spec("mcp") else ["test_*.py"]


@pytest.fixture(scope="session")
def port():
    from tests.serve.driving import open_port

    with open_port() as running:
        yield running


@pytest.fixture
def serve(store):  # noqa: F811
    """Makes a caller of a new app."""
    from espy.serve import create_app
    from tests.serve.threads import Caller, from_header

    return lambda agents, **options: Caller(
        create_app(agents, conversations=store, user=from_header, **options)
    )
