import pytest


@pytest.fixture(autouse=True)
def no_default_observers(monkeypatch):
    for name in ("ESPY_VERBOSE", "ESPY_TRACE", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"
