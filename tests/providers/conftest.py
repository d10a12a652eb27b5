import pytest

from tests.loopback import WIRES


@pytest.fixture(params=WIRES)
def wire(request):
    """The provider of each wire."""
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param
