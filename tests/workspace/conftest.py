import pytest

from espy.workspace import Workspace
from tests.workspace.helpers import fill, needs_sandbox, unconfined


@pytest.fixture
def root(tmp_path):
    files = {"app.py": "x = 1\n", "src/lib.py": "y = 2\n", "tests/test_app.py": "assert True\n"}
    return fill(tmp_path / "repo", {**files, ".gitignore": "build/\n*.log\n"})


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def project(root, store):
    """It needs no bubblewrap."""
    return Workspace(root, store=store, sandbox=unconfined)


@pytest.fixture(params=[pytest.param("bubblewrap", marks=needs_sandbox), unconfined], ids=["overlay", "copy"])
def sandbox(request):
    return request.param
