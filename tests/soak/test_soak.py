import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("first", "last"), [(1, 8), pytest.param(9, 60, marks=pytest.mark.soak)])
def test_the_promises_hold_with_all_features_at_once_and_random_kills(first, last):
    command = [sys.executable, "-m", "tests.soak", str(first), str(last)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    totals = json.loads(result.stdout)
    assert totals["kills"] >= totals["runs"] // 2
    assert totals["effects"] >= 6 * totals["runs"]
