"""The file tools, and what a reading of the folder holds."""

import os
import pickle
import shutil

import pytest

from espy import StorageError, run_together
from espy.toolkits import Files
from espy.workspace import Workspace, WorkspaceError
from tests.workspace.helpers import agent_of, contents, fill, use


async def test_an_agent_changes_its_own_files_and_neither_the_folder_nor_a_fork(project, root):
    before = contents(root)
    agent = agent_of(project)
    fork = agent.fork()
    assert await use(agent, "edit_file", path="app.py", old="1", new="5") == "Edited app.py at line 1."
    await use(agent, "write_file", path="new/deep/file.txt", content="needle")
    assert await use(agent, "search_files", text="needle") == "new/deep/file.txt:1: needle"
    assert [await project.read(each, "app.py") for each in (agent, fork)] == ["x = 5\n", "x = 1\n"]
    assert contents(root) == before and await project.diff(fork) == ""


async def test_it_reads_as_files_does(project, root):
    (root / "link").symlink_to("src")
    (root / "outside").symlink_to("..")
    (root / "loop").symlink_to("loop")
    fill(root, {"wide.txt": "a\r\nb".encode("utf-16"), "blob": b"\0"})
    real = agent_of(Files(root, hidden=True))
    calls = [("list_directory", {"path": path}) for path in (".", "link", "app.py", "outside", "none")]
    paths = (
        "link/lib.py",
        "wide.txt",
        "blob",
        "loop",
        "src",
        "../repo/app.py",
        str(root / "app.py"),
        "/etc/passwd",
    )
    calls += [("read_file", {"path": path}) for path in paths]
    calls += [("search_files", {"text": "="}), ("search_files", {"glob": "*.py", "path": "link"})]
    for name, args in calls:
        assert await use(agent_of(project), name, **args) == await use(real, name, **args), (name, args)
    assert [each.schema for each in project.tools[:3]] == [each.schema for each in real.tools]


async def test_keys_history_and_ignored_files_are_left_out_of_the_snapshot_and_the_store(
    project, root, store
):
    hidden = [
        ".env",
        "src/.env.local",
        ".git/config",
        "src/.git/HEAD",
        "build/a",
        "src/a.log",
        "mine",
        "src/own",
    ]
    fill(root, dict.fromkeys(hidden, "secret"))
    fill(root, {".git/info/exclude": "mine\n", "src/.gitignore": "own\n!kept.log\n", "src/kept.log": ""})
    listed = await use(agent_of(project), "search_files")
    assert listed.split() == [
        ".gitignore",
        "app.py",
        "src/.gitignore",
        "src/kept.log",
        "src/lib.py",
        "tests/test_app.py",
    ]
    assert store.stat().st_mode & 0o077 == 0


async def test_it_sees_the_folder_as_it_is_until_it_has_changed_something(project, root):
    agent = agent_of(project)
    await project.read(agent, "app.py")
    fill(root, {"app.py": "x = 2\n"})
    assert await project.read(agent, "app.py") == "x = 2\n"
    await project.write(agent, "other", "")
    fill(root, {"app.py": "x = 3\n"})
    assert await project.read(agent, "app.py") == "x = 2\n"


async def test_the_forks_of_one_outermost_action_share_one_reading(project, root):
    async def read_twice(agent):
        first = await agent.fork().do_action(project.read, "app.py")
        fill(root, {"app.py": "x = 2\n"})
        return first, await agent.fork().do_action(project.read, "app.py")

    assert await agent_of(project).do_action(read_twice) == ("x = 1\n", "x = 1\n")


async def test_writes_that_your_code_makes_at_once_are_all_kept(project):
    agent = agent_of(project)
    await run_together(lambda name=name: project.write(agent, name, name) for name in "abcd")
    assert (await project.diff(agent)).count("new file") == 4


@pytest.mark.parametrize(
    ("old", "told"), [("zebra", "is not in"), ("a", "4 times"), ("aa", "2 times"), ("", "is empty")]
)
async def test_an_edit_says_whether_its_text_is_missing_or_not_unique(project, root, old, told):
    fill(root, {"f": "aaa a"})
    agent = agent_of(project)
    assert told in await use(agent, "edit_file", path="f", old=old, new="b")
    assert agent.state == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["edit_file", "write_file"])
async def test_a_models_change_keeps_the_line_ends_and_the_encoding(project, root, name, end, encoding):
    fill(root, {"f": f"é{end}b{end}c{end}d{end}".encode(encoding)})
    agent = agent_of(project)
    args = {"old": "b\nc", "new": "B\nnew\nC"} if name == "edit_file" else {"content": "é\nB\nnew\nC\nd\n"}
    await use(agent, name, path="f", **args)
    await project.apply(agent)
    assert (root / "f").read_bytes() == f"é{end}B{end}new{end}C{end}d{end}".encode(encoding)


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("../x", "outside"),
        ("out/x", "outside"),
        ("src", "directory"),
        ("app.py/x", "Not a directory"),
        ("x" * 300, "too long"),
        ("tests/new.py", "read-only"),
        ("alias/test_app.py", "read-only"),
        ("src/poetry.lock", "read-only"),
    ],
)
async def test_a_write_that_cannot_be_made_says_why(root, store, path, why):
    (root / "out").symlink_to(root.parent)
    (root / "alias").symlink_to("tests")
    project = Workspace(root, store=store, read_only=["tests/**", "*.lock"])
    agent = agent_of(project)
    assert why in await use(agent, "write_file", path=path, content="x")
    with pytest.raises(WorkspaceError, match=why):
        await project.write(agent, path, "x")
    assert agent.state == {}


async def test_a_file_past_the_limit_is_refused_by_name_unless_it_is_shared(root, store):
    with open(root / "huge.bin", "wb") as file:
        file.truncate(200 * 2**20)
    with pytest.raises(WorkspaceError, match=r"huge\.bin.*128 MiB.*\.gitignore"):
        await Workspace(root, store=store).read(agent_of(()), "app.py")
    assert await Workspace(root, store=store, shared=root / "huge.bin").read(agent_of(()), "app.py")


async def test_a_tree_past_the_limit_is_refused_before_any_of_it_is_read(root, store):
    for number in range(12):
        with open(root / f"part{number}", "wb") as file:
            file.truncate(100 * 2**20)
    with pytest.raises(WorkspaceError, match="1 GiB"):
        await Workspace(root, store=store).read(agent_of(()), "app.py")


async def test_a_store_inside_the_folder_is_no_part_of_it(root):
    assert "snapshots" not in await use(agent_of(Workspace(root, store=root / "kept")), "search_files")


async def test_a_missing_snapshot_says_what_to_do(project, store):
    agent = agent_of(project)
    await project.write(agent, "a", "a")
    shutil.rmtree(store)
    with pytest.raises(WorkspaceError, match=r"not in the store.*Use the store that"):
        await project.diff(agent)
    agent.state.clear()
    assert await project.read(agent, "app.py") == "x = 1\n"


async def test_a_newer_store_is_refused(root, store):
    fill(store, {"snapshots.git/espy.json": '{"format": "espy-workspaces", "version": 2}'})
    with pytest.raises(StorageError, match="newer espy"):
        await Workspace(root, store=store).read(agent_of(()), "app.py")


async def test_a_full_disk_says_what_to_do_and_changes_nothing(project, monkeypatch):
    agent = agent_of(project)
    await project.write(agent, "a", "a")
    before = dict(agent.state)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(WorkspaceError, match=r"is full.*Free some space"):
        await project.write(agent, "b", "b")
    assert agent.state == before


def test_a_missing_git_says_what_to_do(root, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(WorkspaceError, match="Install git"):
        Workspace(root)


@pytest.mark.parametrize(
    "options",
    [{"sandbox": "docker"}, {"timeout": 0}, {"env": {"A": 1}}, {"read_only": [""]}, {"shared": "nowhere"}],
)
def test_a_wrong_argument_is_named(root, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Workspace(root, **options)


async def test_a_pickled_workspace_works(project):
    agent = agent_of(project)
    await project.write(agent, "a", "a")
    assert await pickle.loads(pickle.dumps(project)).read(agent, "a") == "a"
