import shutil
from pathlib import Path

import anyio
import pytest

from espy import Agent, Budget, BudgetError, StorageError
from espy.batch import run_batch
from espy.testing import ScriptedModel
from tests.batch.jobs import results
from tests.batch.test_runner import echo, once, thrice

SAMPLE = Path(__file__).parents[1] / "samples/batch-v1"


@pytest.mark.parametrize("text", ["my thesis", '{"index": 0, "result": 1, "usage": {}}\n'])
async def test_another_file_is_never_overwritten(agent, out, text):
    out.write_text(text)
    with pytest.raises(StorageError, match="Name another output file") as raised:
        await run_batch(once, ["a"], out, agent=agent)
    assert raised.value.path == str(out)
    assert out.read_text() == text
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    "text", ["my thesis", '{"a": 1}', "[1]\n", '{"index": 7, "result": 1, "usage": {}}\n']
)
async def test_a_file_that_took_the_outputs_place_is_never_overwritten(agent, out, text):
    await run_batch(once, ["a"], out, agent=agent)
    out.write_text(text)
    with pytest.raises(StorageError, match="line 1 is not a row of this job"):
        await run_batch(once, ["a"], out, agent=agent)
    assert out.read_text() == text


@pytest.mark.parametrize("changed", [["a", "x"], ["b", "a"], ["a"], ["a", "b", "c"]])
async def test_a_changed_input_is_noticed(agent, out, changed):
    await run_batch(once, ["a", "b"], out, agent=agent)
    with pytest.raises(StorageError, match="input has changed"):
        await run_batch(once, changed, out, agent=agent)
    assert results(out) == ["A", "B"]


async def test_a_changed_input_is_noticed_before_the_first_row(agent, out):
    with pytest.raises(BudgetError):
        await run_batch(thrice, ["a"], out, agent=agent, budget=Budget(requests=2))
    with pytest.raises(StorageError, match="input has changed"):
        await run_batch(thrice, ["b"], out, agent=agent)


async def test_editing_the_input_during_a_run_changes_nothing(agent, out, tmp_path):
    padding = " " * 1000  # The file is far longer than a read buffer.
    (source := tmp_path / "in.jsonl").write_text(f"1{padding}\n" * 300)

    async def edits(fork, item):
        if source.read_bytes()[:1] == b"1":
            source.write_text(f"2{padding}\n" * 300)
        return item

    await run_batch(edits, source, out, agent=agent)
    assert results(out) == [1] * 300


async def test_another_action_model_or_system_prompt_is_noticed(agent, out):
    await run_batch(once, ["a"], out, agent=agent)
    with pytest.raises(StorageError, match=r"test_runner\.py:once, not test_runner\.py:echo"):
        await run_batch(echo, ["a"], out, agent=agent)
    with pytest.raises(StorageError, match="results from scripted"):
        await run_batch(once, ["a"], out, agent=Agent(None, ScriptedModel([], name="other")))
    with pytest.raises(StorageError, match="another system prompt"):
        await run_batch(once, ["a"], out, agent=Agent("Be brief.", agent.model))


async def test_failed_items_may_be_retried_with_another_model(out):
    await run_batch(once, ["a"], out, agent=Agent(None, ScriptedModel([ValueError()])))
    await run_batch(once, ["a"], out, agent=Agent(None, ScriptedModel(["b"], name="big")), retry_failed=True)
    assert results(out) == ["b"]


async def test_deleting_the_output_starts_again(agent, out):
    await run_batch(once, ["a"], out, agent=agent)
    out.unlink()
    summary = await run_batch(once, ["b"], out, agent=agent)
    assert (results(out), summary.usage.requests) == (["B"], 1)


async def test_an_output_cut_at_any_byte_is_completed(agent, out):
    await run_batch(echo, ["é", "b"], out, agent=agent)
    whole = out.read_bytes()
    for size in [*range(30), *range(len(whole) // 2 - 3, len(whole) // 2 + 3), len(whole) - 1]:
        out.write_bytes(whole[:size])
        await run_batch(echo, ["é", "b"], out, agent=agent)
        assert out.read_bytes() == whole


async def test_a_deleted_row_is_made_again(agent, out):
    await run_batch(once, list("abc"), out, agent=agent)
    out.write_text("".join(out.read_text().splitlines(keepends=True)[1:]))
    await run_batch(once, list("abc"), out, agent=agent)
    assert (results(out), len(agent.model.requests)) == (["A", "B", "C"], 4)


async def test_a_job_cannot_run_twice_at_once(agent, out):
    async def nested(fork, item):
        with pytest.raises(StorageError, match="in use"):
            await run_batch(nested, [1], out, agent=agent)
        return "refused"

    await run_batch(nested, [1], out, agent=agent)
    assert results(out) == ["refused"]


async def test_only_the_items_in_flight_have_journals(agent, out):
    async def count(fork, item):
        await thrice(fork, item)
        await anyio.sleep(0)
        return len(list(Path(f"{out}.espy").glob("[0-9]*")))

    await run_batch(count, range(40), out, agent=agent, concurrency=4)
    assert 1 <= max(results(out)) <= 4
    assert not list(Path(f"{out}.espy").glob("[0-9]*"))


async def test_a_folder_cannot_be_the_output(agent, tmp_path):
    for output in (tmp_path, tmp_path / "missing/out.jsonl"):
        with pytest.raises(ValueError, match="cannot be the output"):
            await run_batch(once, [1], output, agent=agent)


async def test_the_stored_sample_resumes(agent, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "out.jsonl.espy/1.jsonl").open("a") as journal:
        journal.write('{"usage":{"requ')

    summary = await run_batch(thrice, ["x", "y"], tmp_path / "out.jsonl", agent=agent, name="flow.py:thrice")

    assert results(tmp_path / "out.jsonl") == [["A X", "B X", "C X"], ["A Y", "B Y", "C Y"]]
    assert (len(agent.model.requests), summary.usage.requests) == (1, 6)


@pytest.mark.parametrize("name", ["job.jsonl", "1.jsonl"])
async def test_a_job_from_a_newer_espy_is_left_alone(agent, tmp_path, name):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    state = tmp_path / "out.jsonl.espy" / name
    state.write_text(newer := state.read_text().replace('"version":1', '"version":2', 1))
    with pytest.raises(StorageError, match="Upgrade espy"):
        await run_batch(thrice, ["x", "y"], tmp_path / "out.jsonl", agent=agent, name="flow.py:thrice")
    assert state.read_text() == newer
