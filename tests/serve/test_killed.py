"""Workers that are killed while they serve threads."""

import sys

import pytest

from tests.serve import killing


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.soak)])
def test_no_finished_turn_is_lost_and_no_approved_call_runs_twice(address, tmp_path, kills):
    counts = killing.run(address, tmp_path / "log", kills=kills)
    print(dict(counts))
    assert counts["killed"] >= kills
    assert counts["finished"] and counts["approved"] and counts["cut off"]
