"""A folder as people really have one: in a repository, with ignored, private and outdated files."""

import os
import subprocess

import pytest

from espy import journal
from espy.workspace import Workspace, WorkspaceError
from tests.workspace.helpers import agent_of, contents, fill, unconfined, use


def git(folder, *arguments, **options):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, **options)


@pytest.mark.parametrize(
    ("command", "there"),
    [
        ("mkdir build; mv app.py build/", "build/app.py"),
        ("mkdir build; mv app.py build/; echo z >> build/app.py", "build/app.py"),
        ("mv app.py old.log", "old.log"),
        ("mv app.py .env", "app.py"),
    ],
)
async def test_a_file_that_is_moved_to_an_ignored_path_is_not_lost(project, root, command, there):
    agent = agent_of(project)
    await project.run(agent, command)
    await project.apply(agent)
    assert (root / there).read_text().startswith("x = 1\n")
    assert (root / "app.py").exists() == (there == "app.py")


async def test_a_model_is_told_that_a_path_is_ignored_and_a_template_is_not(project):
    agent = agent_of(project)
    assert "will not get this file" in await use(agent, "write_file", path="a.log", content="a")
    assert "will not" not in await use(agent, "write_file", path=".env.example", content="KEY=")
    assert await project.apply(agent) == [".env.example"]


async def test_a_journal_tells_folders_and_settings_apart(tmp_path, store):
    async def copy_name(name, **options):
        project = Workspace(fill(tmp_path / name, {"who": name}), store=store, sandbox=unconfined, **options)
        agent = agent_of(project)
        await project.run(agent, "cp who out")
        return await project.diff(agent)

    with journal(tmp_path / "journal"):
        await copy_name("A")
        await copy_name("Z")
    with journal(tmp_path / "journal"):
        assert "+Z" in await copy_name("Z")
        assert await copy_name("A", read_only="out") == ""


async def test_caches_do_not_hide_what_the_user_changes_afterwards(project, root):
    agent = agent_of(project)
    await project.run(agent, "mkdir .pytest_cache; echo a > .pytest_cache/a")
    assert (await project.run(agent, "cat .pytest_cache/a")).output == "a\n"
    fill(root, {"app.py": "x = 2\n"})
    assert await project.read(agent, "app.py") == "x = 2\n"


async def test_a_subfolder_has_its_repositorys_rules_and_a_patch_that_git_takes(tmp_path, store):
    files = {".gitignore": "secret*\n/svc/out\n", "svc/secret.json": "key", "svc/app.py": "x = 1\n"}
    top = fill(tmp_path / "top", {**files, "svc/secrets/fixture": "kept", "svc/secrets/other": "key"})
    git(top, "init")
    git(top, "add", "--force", "svc/secrets/fixture")
    project = Workspace(top / "svc", store=store, sandbox=unconfined)
    agent = agent_of(project)
    ran = await project.run(agent, "find . -type f | sort; echo y >> app.py; touch out")
    assert ran.output.split() == ["./app.py", "./secrets/fixture"]
    git(top / "svc", "apply", input=(await project.diff(agent)).encode())
    assert (top / "svc/app.py").read_text() == "x = 1\ny\n" and not (top / "svc/out").exists()


async def test_a_worktree_has_its_repositorys_excludes_and_an_ignored_folder_is_whole(tmp_path, store):
    top = fill(tmp_path / "top", {".gitignore": "scratch/\n", "scratch/a": "a"})
    git(top, "init")
    git(top, "commit", "--allow-empty", "-m", "first")
    git(top, "worktree", "add", tmp_path / "tree")
    fill(top, {".git/info/exclude": "mine\n"})
    fill(tmp_path / "tree", {"mine": "key", "ours": "text"})
    for folder, seen in ((tmp_path / "tree", "ours\n"), (top / "scratch", "a\n")):
        project = Workspace(folder, store=store, sandbox=unconfined)
        assert (await project.run(agent_of(project), "ls")).output == seen


async def test_the_folders_own_files_keep_their_order_and_their_permissions(root, store, sandbox):
    fill(root, {"out": "old", "source": "new", "key": "private"})
    os.utime(root / "out", (1, 1))
    (root / "key").chmod(0o600)
    project = Workspace(root, store=store, sandbox=sandbox)
    agent = agent_of(project)
    assert (await project.run(agent, "test source -nt out && mv key moved")).status == 0
    assert await project.apply(agent) == ["key", "moved"]
    assert (root / "moved").stat().st_mode & 0o777 == 0o600


async def test_an_attempt_cannot_apply_itself(project, root):
    before = contents(root)
    attempt = agent_of(project).fork(speculative=True)
    await project.write(attempt, "app.py", "x = 2\n")
    with pytest.raises(WorkspaceError, match="may be thrown away"):
        await project.apply(attempt)
    assert contents(root) == before


async def test_what_the_system_refuses_is_an_error_that_names_the_path(project, root):
    broken = Workspace(root, store=root.parent / "repo/app.py/store")
    with pytest.raises(WorkspaceError, match=r"cannot use .*app\.py/store"):
        await broken.read(agent_of(broken), "app.py")
    deep = "/".join(["n" * 200] * 12)
    ran = await project.run(agent_of(project), f"mkdir -p {deep}")
    assert ran.status and "longer than 2,000 bytes" in ran.output
