"""Random writes, commands, forks, adoptions and failures, beside plain folders that get the same."""

import random
import shutil
import subprocess
from contextlib import suppress

import pytest

from espy.workspace import Workspace, WorkspaceError
from tests.rounds import rounds
from tests.workspace.helpers import agent_of, contents, fill

PATHS = ["a", "b", "a/a", "a/b", "b/a", "a/a/a", "a/a/b", "c", "build", "build/a"]
COMMANDS = [
    "echo {word} >> {one}",
    "mkdir -p {one}",
    "rm -rf {one}",
    "rm -rf {one}; mkdir -p {one}; echo {word} > {one}/a",
    "rm -rf {one}; echo {word} > {one}",
    "test -f {one} && mv -T {one} {other}",
    "test -e {other} || cp -r {one} /tmp/{word} && mv /tmp/{word} {other}; rm -rf /tmp/{word}",
    "test -f {one} && chmod +x {one}",
    "ln -sT missing/{word} {one}",
]
LOOK = "find . -printf '%p %y %l\\n' -type f -perm -u+x -printf 'runs %p\\n' | sort; grep -r '' . | sort"


def plainly(folder, command):
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize("seed", range(rounds(2, 12)))
async def test_every_fork_is_like_a_plain_folder_that_had_the_same_done_to_it(tmp_path, sandbox, seed):
    chance = random.Random(seed)
    root = fill(tmp_path / "root", {"a/a/a": "1\n", "a/b": "2\n", "b": "3\n", ".gitignore": "/build\n"})
    project = Workspace(root, store=tmp_path / "store", sandbox=sandbox)

    def copy_of(folder):
        return shutil.copytree(folder, tmp_path / f"plain{chance.random()}", symlinks=True)

    async def change(agent, folder):
        one, other = chance.sample(PATHS, 2)
        word = f"w{tmp_path.name[-9:]}{chance.getrandbits(40)}{id(root)}"
        if chance.random() < 0.75:
            command = chance.choice(COMMANDS).format(one=one, other=other, word=word)
            await project.run(agent, command)
            plainly(folder, command)
        elif not any(each.is_symlink() for each in (folder / one, *(folder / one).parents)):
            with suppress(WorkspaceError):
                await project.write(agent, one, word)
            with suppress(OSError):
                fill(folder, {one: word})

    async def fail(agent, folder):
        await change(agent, folder)
        raise KeyError

    folders = {agent_of(project): copy_of(root)}
    for _ in range(30):
        agent = chance.choice(list(folders))
        match chance.choice(["change"] * 7 + ["fork", "adopt", "fail"]):
            case "change":
                await change(agent, folders[agent])
            case "fork":
                folders[agent.fork()] = copy_of(folders[agent])
            case "adopt":
                other = chance.choice(list(folders))
                agent.adopt(other)
                folders[agent] = copy_of(folders[other])
            case "fail":
                with suppress(KeyError):
                    await agent.do_action(fail, copy_of(folders[agent]))
        assert (await project.run(agent, LOOK)).output == plainly(folders[agent], LOOK)
    for each, folder in folders.items():
        assert (await project.run(each, LOOK)).output == plainly(folder, LOOK)
    await project.apply(agent)
    # The ignored folder gets only what was moved there, which needs one of the first files to be gone.
    applied = contents(root)
    moved = {path: found for path, found in applied.items() if path.split("/")[0] == "build"}
    assert moved.items() <= contents(folders[agent]).items()
    assert not (moved and applied.keys() >= {"a/a/a", "a/b", "b"})
    for folder in (root, folders[agent]):
        plainly(folder, "rm -rf build")
    assert contents(root) == contents(folders[agent])
