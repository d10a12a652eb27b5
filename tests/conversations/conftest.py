import pytest

from espy.conversations import Conversations
from tests.conversations.databases import KINDS, NO_POSTGRES, empty_database, has_postgres


@pytest.fixture(params=KINDS)
def address(request, tmp_path):
    if request.param == "postgres" and not has_postgres():
        pytest.skip(NO_POSTGRES)
    with empty_database(request.param, tmp_path) as address:
        yield address


@pytest.fixture
def connect(address):
    """Makes stores on one database. Each has connections of its own, as another process would."""
    stores = []

    def connect(**options):
        stores.append(Conversations(address, **options))
        return stores[-1]

    yield connect
    for store in stores:
        store.close()


@pytest.fixture
def store(connect):
    return connect()
