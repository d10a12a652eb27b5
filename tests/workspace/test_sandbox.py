"""What a command can reach. Each guard is tried only on folders and a server that the test has made."""

import shutil
import socket
import sys
import venv

import pytest

from espy.workspace import Workspace
from tests.workspace.helpers import agent_of, fill, needs_sandbox

pytestmark = needs_sandbox


async def run(root, store, command, **options):
    project = Workspace(root, store=store, **options)
    return await project.run(agent_of(project), command)


async def test_it_sees_its_forks_files_at_the_folders_own_path(root, store):
    project = Workspace(root, store=store)
    agent = agent_of(project)
    await project.write(agent, "app.py", "x = 2\n")
    assert (await project.run(agent, f"pwd; cat {root}/app.py")).output == f"{root}\nx = 2\n"


async def test_it_sees_no_other_folder_no_left_out_file_and_not_the_store(root, store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    secrets = {
        "home/.ssh/key": "secret",
        "beside/file": "secret",
        "repo/.env": "secret",
        "repo/a.log": "secret",
    }
    fill(tmp_path, secrets)
    (root / "link").symlink_to(tmp_path / "beside")
    for name in (".venv", "node_modules"):
        (root / name).symlink_to(tmp_path / "beside")
    paths = [
        *(tmp_path / name for name in secrets),
        "link/file",
        ".venv/file",
        "node_modules/file",
        "~/.ssh/key",
    ]
    result = await run(root, store, f"cat {' '.join(map(str, paths))}; ls {store}")
    assert "secret" not in result.output and result.output.count("No such file") == len(paths) + 1


async def test_it_gets_none_of_your_variables_but_those_that_you_give(root, store, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "secret")
    result = await run(root, store, "env; cat /proc/[0-9]*/environ", env={"MODE": "test"})
    assert "secret" not in result.output and "MODE=test" in result.output


async def test_it_can_read_what_is_shared_and_change_none_of_it(root, store, tmp_path):
    fill(
        tmp_path,
        {"data/file": "outside ", "repo/node_modules/file": "package ", "repo/build/big/file": "inside"},
    )
    files = [tmp_path / "data/file", root / "node_modules/file", root / "build/big/file"]
    project = Workspace(root, store=store, shared=[tmp_path / "data", root / "build/big"])
    agent = agent_of(project)
    assert (await project.run(agent, f"cat {' '.join(map(str, files))}")).output == "outside package inside"
    for file in files:
        assert (
            await project.run(agent, f"mount -o remount,rw,bind {file.parent}; echo changed > {file}")
        ).status
    assert all("changed" not in file.read_text() for file in files) and agent.state == {}


async def test_a_link_cannot_lead_a_mount_outside(root, store, tmp_path):
    fill(tmp_path, {"repo/build/big/file": "", "beside/file": ""})
    project = Workspace(root, store=store, shared=root / "build/big")
    agent = agent_of(project)
    await Workspace(root, store=store).run(agent, f"ln -s /oldroot{tmp_path}/beside build")
    assert (await project.run(agent, "true")).status == 0 and not (tmp_path / "beside/big").exists()


async def test_temporary_files_last_for_one_command(root, store):
    assert (await run(root, store, "echo a > /tmp/note && echo b > ~/note")).status == 0
    assert (await run(root, store, "cat /tmp/note")).status != 0


@pytest.mark.parametrize("network", [False, True])
async def test_it_reaches_a_server_only_with_network(root, store, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 5)"
        assert ((await run(root, store, f'python -c "{connect}"', network=network)).status == 0) == network


async def test_an_editable_install_in_the_folders_venv_tests_the_forks_code(root, store):
    venv.create(root / ".venv", symlinks=True)
    [packages] = (root / ".venv").glob("lib/python*/site-packages")
    (packages / "project.pth").write_text(f"{root}/src\n")
    project = Workspace(root, store=store)
    agent = agent_of(project)
    await project.write(agent, "src/lib.py", "y = 7\n")
    result = await project.run(agent, "cd /tmp; python -c 'import lib, sys; print(lib.y, sys.prefix)'")
    assert result.output == f"7 {root}/.venv\n"


async def test_otherwise_python_is_the_running_one(root, store):
    assert (
        await run(root, store, "python -c 'import pytest, sys; print(sys.prefix)'")
    ).output == f"{sys.prefix}\n"


async def test_a_bubblewrap_with_no_overlays_gets_a_plain_copy(root, store, tmp_path, monkeypatch):
    older = f'#!/bin/sh\ncase "$*" in *--overlay*) exit 1;; esac\nexec {shutil.which("bwrap")} "$@"'
    (fill(tmp_path, {"bin/bwrap": older}) / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    project = Workspace(root, store=store)
    agent = agent_of(project)
    assert (await project.run(agent, "mv src lib; pwd")).output == f"{root}\n"
    assert await project.apply(agent) == ["lib/lib.py", "src/lib.py"]
