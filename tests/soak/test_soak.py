import json
from pathlib import Path

import pytest

from tests.forked import run_python


@pytest.mark.parametrize(("first", "last"), [(1, 8), pytest.param(9, 60, marks=pytest.mark.soak)])
def test_the_promises_hold_with_all_features_at_once_and_random_kills(first, last):
    pytest.importorskip("starlette", reason="needs the serve extra")
    result = run_python("-m", "tests.soak", first, last, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    totals = json.loads(result.stdout)
    assert totals["kills"] >= totals["runs"] // 2
    assert all(totals.get(each) for each in ("cancels on asyncio", "tenant served", "tenant cancelled"))
    assert totals["effects"] >= 6 * totals["runs"]
