"""The recipe of docs/flows.md, in one process for each day."""

import json
import os
import re
from pathlib import Path

from tests.forked import run_python
from tests.loopback import KEY
from tests.test_docs import RUNNER

PAGE = Path(__file__).parents[2] / "docs/flows.md"


def test_the_flow_goes_on_the_next_day_and_pays_for_nothing_twice(server, tmp_path):
    recipe = re.search(r"(?s)## A person in the middle.*?```python\n(.*?)```", PAGE.read_text())[1]
    variables = {"ESPY_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}

    def day():
        done = run_python(
            "-c", RUNNER, PAGE, input=json.dumps([recipe]), cwd=tmp_path, env=os.environ | variables
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    server.reply("A draft.")
    server.reply("The final text.")
    assert "A draft." in day() and "A draft." in day()
    assert len(server.requests) == 1
    (tmp_path / "remarks.txt").write_text("Make it warmer.")
    assert day() == "The final text.\n"
    (tmp_path / "remarks.txt").unlink()
    assert day() == "The final text.\n"
    assert len(server.requests) == 2 and "Make it warmer." in str(server.requests[1].messages)
