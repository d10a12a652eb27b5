"""Commands, on an overlay and on a plain copy."""

import os
import shutil

import anyio
import pytest

from espy import ActionTimeoutError, Paused
from espy.workspace import Workspace
from tests.state.helpers import call
from tests.workspace.helpers import agent_of, contents, fill, processes_with, use


@pytest.fixture
def project(root, store, sandbox):
    return Workspace(root, store=store, sandbox=sandbox, read_only="tests/**")


async def test_the_next_command_sees_what_the_last_one_left_and_no_other_fork_does(project, root):
    before = contents(root)
    agent = agent_of(project)
    fork = agent.fork()
    await project.run(
        agent, "mkdir build empty; echo o > build/out; rm -r src; chmod 600 app.py; ln -s app.py l"
    )
    look = "cat build/out l; ls; stat -c %a app.py"
    assert (await project.run(agent, look)).output.split() == "o x = 1 app.py build empty l tests 600".split()  # noqa: SIM905
    assert (await project.run(fork, "ls")).output.split() == ["app.py", "src", "tests"]
    assert contents(root) == before and fork.state == {}


async def test_a_status_and_both_kinds_of_output_come_back(project):
    result = await project.run(
        agent_of(project), r"echo a; echo b >&2; echo c > /dev/stdout; printf '\377'; cat; exit 3"
    )
    assert (result.status, result.output) == (3, "a\nb\nc\n\ufffd")


async def test_python_never_runs_an_earlier_version_of_a_file(project):
    agent = agent_of(project)
    for value in "234":
        await project.write(agent, "app.py", f"x = {value}\n")
        assert (await project.run(agent, "python -c 'import app; print(app.x)'")).output == f"{value}\n"
    assert "pycache" not in await project.diff(agent)


async def test_files_keep_the_order_in_which_they_were_written(project):
    """That is what `make` goes by."""
    agent = agent_of(project)
    newer = "test app.py -nt built && echo stale || echo fresh"
    seen = []
    for change in ("cp app.py built", "touch app.py", "touch built"):
        await project.run(agent, change)
        seen.append((await project.run(agent, newer)).output)
    await project.write(agent, "app.py", "x = 9\n")
    assert [*seen, (await project.run(agent, newer)).output] == ["fresh\n", "stale\n"] * 2


@pytest.mark.parametrize(
    "cheat",
    [
        "echo pass > tests/test_app.py",
        "rm -r tests",
        "mv tests t; ln -s src tests; rm -r t",
        "touch tests/conftest.py",
    ],
)
async def test_a_change_to_a_read_only_path_is_undone_and_the_model_is_told(project, cheat):
    agent = agent_of(project)
    assert "read-only paths were undone: tests" in await use(
        agent, "run_command", command=f"{cheat}; echo > kept"
    )
    assert (await project.run(agent, "ls tests; cat tests/*")).output == "test_app.py\nassert True\n"
    assert await project.apply(agent) == ["kept"]


async def test_running_read_only_tests_is_no_change(project):
    agent = agent_of(project)
    assert (
        await use(agent, "run_command", command="cd tests; python -c 'import test_app'") == "Exit status 0."
    )
    assert agent.state == {}


async def test_a_long_output_is_cut_in_the_middle_and_the_model_can_read_the_rest(project):
    agent = agent_of(project)
    told = await use(agent, "run_command", command="seq 100000")
    assert told.startswith("Exit status 0.\n1\n") and told.endswith("100000") and len(told) < 21_000
    assert '".espy-output"' in told
    assert (await use(agent, "read_file", path=".espy-output", line=50_000)).startswith("50000\n")
    assert await project.diff(agent) == ""


async def test_a_command_that_never_ends_is_stopped_with_its_processes(root, store, sandbox):
    word = f"9{os.getpid()}1"
    project = Workspace(root, store=store, sandbox=sandbox, timeout=1)
    result = await project.run(agent_of(project), f"echo begun; trap '' TERM; sleep {word} & sleep {word}")
    assert (
        result.status == 124
        and result.output == "begun\n[The command was stopped: it had not ended after 1 s.]\n"
    )
    assert processes_with(word) == []


async def test_a_process_in_the_background_ends_with_its_command(project):
    word = f"9{os.getpid()}2"
    assert (await project.run(agent_of(project), f"sleep {word} &")).status == 0
    assert processes_with(word) == []


async def test_a_cancelled_command_leaves_the_files_as_the_messages_are_left(project, store):
    word = f"9{os.getpid()}3"
    replies = [
        call("write_file", path="kept", content=""),
        call("run_command", command=f"rm kept; sleep {word}"),
    ]
    agent = agent_of(project, *replies)
    async with anyio.create_task_group() as group:
        group.start_soon(agent.ask, "Go.")
        while not processes_with(f"sleep\0{word}"):
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert agent.messages[-1].text.startswith("interrupted") and processes_with(word) == []
    assert await project.apply(agent) == ["kept"] and not list(store.glob("espy-work-*/*/files"))


async def test_an_action_that_fails_takes_back_your_own_changes(project):
    async def work(agent):
        await project.run(agent, "rm app.py")
        await anyio.sleep_forever()

    agent = agent_of(project)
    with pytest.raises(ActionTimeoutError):
        await agent.do_action(work, timeout=0.5)
    assert await project.diff(agent) == ""


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("yes", "output passed the limit of 8 MiB"),
        ("truncate -s 2G big; sleep 60", "wrote more than 1 GiB"),
        ("truncate -s 200M big", "'big' is over the limit of 128 MiB"),
        ("mkdir -p $(seq -s / 120)", "100 folders deep"),
    ],
)
async def test_a_command_past_a_limit_is_stopped_by_name(project, command, told):
    agent = agent_of(project)
    result = await project.run(agent, command)
    assert result.status != 0 and told in result.output[-500:] and agent.state == {}


@pytest.mark.parametrize("options", [{"sandbox": None}, {"network": True}])
async def test_a_command_that_can_reach_the_world_needs_approval(root, store, options):
    project = Workspace(root, store=store, **options)
    assert [each.name for each in project.tools if not each.repeatable] == ["run_command"]
    assert all(each.sequential for each in project.tools)
    with pytest.raises(Paused):
        await agent_of(project, call("run_command", command="true")).ask("Go.")


async def test_with_no_sandbox_it_still_runs_on_a_copy_with_the_folders_packages(root, store):
    fill(root, {"node_modules/left/index.js": "pad"})
    project = Workspace(root, store=store, sandbox=None)
    agent = agent_of(project)
    assert (await project.run(agent, "cat node_modules/left/index.js; rm app.py")).output == "pad"
    assert (root / "app.py").exists() and await project.apply(agent) == ["app.py"]


@pytest.mark.parametrize(
    "bwrap", [None, "#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1"]
)
async def test_where_bubblewrap_cannot_run_nothing_runs_and_the_file_tools_work(
    root, store, tmp_path, monkeypatch, bwrap
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    if bwrap:
        (fill(tmp_path, {"bin/bwrap": bwrap}) / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    agent = agent_of(Workspace(root, store=store))
    assert "apt install bubblewrap" in await use(agent, "run_command", command=f"echo > {tmp_path}/ran")
    assert not (tmp_path / "ran").exists() and "Edited" in await use(
        agent, "edit_file", path="app.py", old="1", new="2"
    )
