"""`diff` and `apply`."""

import os
import shutil
import subprocess

import pytest

from espy.workspace import Workspace, WorkspaceError
from tests.workspace.helpers import agent_of, contents, fill

ODD = [
    "with space",
    "new\nline",
    'quo"te\\',
    "-dash",
    ":colon",
    "é☃",
    "*",
    os.fsdecode(b"latin\xe9"),
    "git~1",
]


@pytest.fixture
def odd_root(root):
    fill(root, {f"odd/{name}": name.encode(errors="replace") for name in ODD})
    fill(root, {":top": "", "crlf.txt": "a\r\nb\r\n", "binary": bytes(range(256)), "old.txt": b"caf\xe9\n"})
    fill(root, {".gitattributes": "* text=auto eol=lf\n", "nested/file": "in a repository of its own"})
    subprocess.run(["git", "init", "--quiet", root / "nested"], check=True)
    (root / "empty/deeper").mkdir(parents=True)
    (root / "link").symlink_to("odd")
    (root / "dangling").symlink_to("/nowhere")
    (root / "app.py").chmod(0o755)
    return root


async def test_odd_files_come_through_unchanged(odd_root, store, sandbox):
    before = contents(odd_root)
    project = Workspace(odd_root, store=store, sandbox=sandbox)
    agent = agent_of(project)
    assert (await project.run(agent, "rm dangling; mkdir copy; cp -a ./[!c]* crlf.txt copy")).status == 0
    await project.apply(agent)
    del before["dangling"]
    seen = {name: each for name, each in before.items() if name[0] != "." and "/.git" not in name}
    assert contents(odd_root / "copy") == seen
    assert {name: each for name, each in contents(odd_root).items() if not name.startswith("copy")} == before


async def test_git_apply_takes_the_patch_and_gives_what_apply_does(odd_root, store, sandbox, tmp_path):
    (odd_root / ".gitattributes").unlink()
    (odd_root / "odd/git~1").unlink()  # Git refuses that name.
    twin = shutil.copytree(odd_root, tmp_path / "twin", symlinks=True)
    project = Workspace(odd_root, store=store, sandbox=sandbox)
    agent = agent_of(project)
    changes = r"""for f in odd/* binary old.txt nested/file; do printf 'x\351\n' >> "$f"; done
    printf 'c\r\n' >> crlf.txt
    chmod -x app.py; rm -r src link; echo file > src; mkdir link; echo > link/in; ln -s crlf.txt new"""
    assert (await project.run(agent, changes)).status == 0
    patch = await project.diff(agent)
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=twin, check=True, capture_output=True)
    await project.apply(agent)
    assert contents(odd_root) == contents(twin) and "+c\r\n" in patch
    assert (await project.diff(agent), agent.state) == ("", {})


async def test_ignored_files_caches_and_git_are_never_written(project, root):
    fill(root, {".git/config": "mine", ".env": "mine", "src/run.log": "mine"})
    agent = agent_of(project)
    await project.run(agent, "mkdir -p .git build .pytest_cache out; echo out/ >> .gitignore; rm -r src")
    for path in (".git/config", ".env", "build/a", ".pytest_cache/a", "out/a", "a.log"):
        await project.write(agent, path, "theirs")
    assert "theirs" not in await project.diff(agent)
    assert await project.apply(agent) == [".gitignore", "src/lib.py"]
    assert sorted(os.listdir(root)) == [".env", ".git", ".gitignore", "app.py", "src", "tests"]
    assert "theirs" not in repr(contents(root)) and os.listdir(root / "src") == ["run.log"]


async def test_it_writes_only_what_the_agent_changed_and_keeps_its_permissions(project, root):
    (root / "app.py").chmod(0o640)
    agent = agent_of(project)
    await project.write(agent, "app.py", "x = 2\n")
    fill(root, {"src/lib.py": "the user's"})
    await project.apply(agent)
    assert [(root / name).read_text() for name in ("app.py", "src/lib.py")] == ["x = 2\n", "the user's"]
    assert (root / "app.py").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("agents", "users", "named"),
    [
        ("echo a > app.py", "echo u > app.py", "app.py"),
        ("echo a > app.py", "rm app.py", "app.py"),
        ("rm app.py", "echo u > app.py", "app.py"),
        ("echo a > new", "echo u > new", "new"),
        ("rm -r src; echo a > src", "echo u > src/mine.log", "src/mine.log"),
        ("echo a > src/new", "mv src ../elsewhere; ln -s ../elsewhere src", "src/new"),
    ],
)
async def test_if_a_file_has_also_changed_it_names_that_and_writes_nothing(
    project, root, agents, users, named
):
    agent = agent_of(project)
    await project.run(agent, f"echo > aaa; {agents}")
    subprocess.run(users, shell=True, cwd=root, check=True)
    before = contents(root)
    with pytest.raises(WorkspaceError, match=f"Nothing was written.* in .*: {named}\\."):
        await project.apply(agent)
    assert contents(root) == before and "aaa" in await project.diff(agent)
    assert not (root.parent / "elsewhere/new").exists()


async def test_a_file_that_is_already_right_counts_as_done(project, root):
    agent = agent_of(project)
    await project.run(agent, "echo a > app.py; rm src/lib.py; echo b > b")
    subprocess.run("echo a > app.py; rm src/lib.py", shell=True, cwd=root, check=True)
    await project.apply(agent)
    assert (root / "b").read_text() == "b\n"


@pytest.mark.parametrize(
    "command",
    ["ln -s /tmp l", "ln -s ../.. src/l", "ln -s . a; ln -s a/.. l", "ln -s out/x l", "ln -s out.log/x l"],
)
async def test_it_makes_no_link_that_leads_outside(project, root, tmp_path, command):
    for name in ("out", "out.log"):
        (root / name).symlink_to(tmp_path)
    before = contents(root)
    agent = agent_of(project)
    await project.run(agent, command)
    with pytest.raises(WorkspaceError, match=r"would lead outside .*l\."):
        await project.apply(agent)
    assert contents(root) == before


async def test_it_replaces_a_link_and_never_writes_through_one(project, root, tmp_path):
    target = fill(tmp_path / "outside", {"file": "mine"})
    (root / "to_file").symlink_to(target / "file")
    (root / "to_folder").symlink_to(target)
    agent = agent_of(project)
    await project.run(agent, "rm to_file to_folder; mkdir to_folder; echo a | tee to_file to_folder/file")
    await project.apply(agent)
    assert (target / "file").read_text() == "mine" and (root / "to_folder/file").read_text() == "a\n"


async def test_after_apply_the_same_action_sees_the_new_folder(project):
    async def work(agent):
        await project.write(agent, "app.py", "x = 2\n")
        await project.apply(agent)
        return await project.read(agent, "app.py")

    assert await agent_of(project).do_action(work) == "x = 2\n"
