import json
import shutil

from espy import journal
from espy.testing import ScriptedModel
from tests.flows.released import SAMPLE, run


async def test_a_released_journal_of_votes_and_searches_replays(tmp_path):
    with journal(shutil.copy(SAMPLE, tmp_path), live=False):
        results = await run(ScriptedModel([]))
    assert results == json.loads(SAMPLE.with_name("flows-results-v1.json").read_text())
