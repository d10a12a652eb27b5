"""`Workspace`: an agent's files, as a snapshot whose id is in its state."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import anyio
import attrs

from espy import Agent, Tool, ToolError, action_ids, recorded
from espy.workspace import _applying
from espy.workspace._commands import Sandbox, Settings, run_command
from espy.workspace._errors import MAX_FILE_BYTES, MissingSnapshotError, WorkspaceError
from espy.workspace._git import find_git
from espy.workspace._opening import OpenStore, in_thread
from espy.workspace._store import default_store
from espy.workspace._tools import Tools, shortened
from espy.workspace._view import View, view_of

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_MOST_READINGS = 10_000
_LONGEST_NOTE = 100_000
_LONGEST_COMMAND = 100_000  # Linux takes no longer argument.

# Two changes to one agent's files must not both start from the same snapshot.
_turns: weakref.WeakKeyDictionary[Agent, anyio.Lock] = weakref.WeakKeyDictionary()


@attrs.frozen
class CommandResult:
    """How a command ended.

    Attributes:
        status: Its exit status. It is not 0 if the command was stopped, as at its timeout.
        output: Its output and its errors, as they came. A last line in brackets says why it was stopped, or
            which of its changes were undone.
    """

    status: int
    output: str


class Workspace:
    """A toolkit with which an agent edits a folder's files and runs commands. The folder does not change.

    The agent's state holds the id of a snapshot, so its files fork, roll back, replay and are stored as its
    messages are. Until it has changed something, it sees the folder as it is. `apply` writes the changes.

    Args:
        root: The folder. `.git`, `.env` files and what `.gitignore` names are left out.
        read_only: Patterns, such as `"tests/**"`, of paths whose changes are undone.
        shared: More files and folders that a command may read, at their own paths.
        env: More variables for a command. Of yours, it otherwise gets only `PATH` and the locale.
        network: Whether a command can reach the network. `run_command` then needs approval.
        sandbox: `"bubblewrap"`, or a function of `(copy, root, command)` that gives the program to run as a
            list. With `None`, commands run unconfined, and `run_command` needs approval.
        timeout: The seconds after which a command is stopped.
        store: The folder that keeps the snapshots; by default `espy/workspaces` in your data folder.

    Attributes:
        tools: `list_directory`, `read_file`, `search_files`, `write_file`, `edit_file` and `run_command`.

    Raises:
        WorkspaceError: git is not installed.
    """

    def __init__(
        self,
        root: StrPath,
        *,
        read_only: str | Iterable[str] = (),
        shared: StrPath | Iterable[StrPath] = (),
        env: Mapping[str, str] | None = None,
        network: bool = False,
        sandbox: Sandbox = "bubblewrap",
        timeout: float = 120,
        store: StrPath | None = None,
    ) -> None:
        folder = _real(root)
        if not folder.is_dir() or folder == folder.parent:
            raise ValueError(f"A Workspace needs a project's folder, and {os.fspath(root)!r} is not one.")
        if not (sandbox in ("bubblewrap", None) or callable(sandbox)):
            raise TypeError(f'sandbox is "bubblewrap", a function or None, not {sandbox!r:.80}.')
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout is a number of seconds above 0, not {timeout!r:.80}.")
        if not all(isinstance(each, str) for pair in (env or {}).items() for each in pair):
            raise TypeError("env takes names and values that are text.")
        find_git()
        self._settings = Settings(
            root=folder,
            store=_real(default_store() if store is None else store),
            read_only=_patterns(read_only, folder),
            shared=_shared(shared, folder),
            env=dict(env or {}),
            network=bool(network),
            sandbox=sandbox,
            timeout=timeout,
        )
        if self._settings.store == folder:
            raise ValueError("store cannot be the workspace's own folder. Name another.")
        self._key = f"espy.workspace:{folder}"
        self._readings: OrderedDict[str, str] = OrderedDict()  # By the id of an outermost action.
        self._reading = threading.Lock()
        is_confined = sandbox is not None and not network
        self.tools: list[Tool[..., Any]] = Tools(self._on_view, self._run_for_model).make(
            is_confined=is_confined
        )

    def __repr__(self) -> str:
        return f"Workspace({str(self._settings.root)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reading"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _reading=threading.Lock())

    async def read(self, agent: Agent, path: StrPath) -> str:
        """The exact text of one of the agent's files.

        Raises:
            WorkspaceError: There is no such file, or it is not text.
        """

        def read(view: View) -> str:
            with view.tools.locate(os.fspath(path)) as real:
                return view.tools.decode(real)[0].removeprefix("\ufeff")

        return await self._for_your_code(agent, read)

    async def write(self, agent: Agent, path: StrPath, text: str) -> None:
        """Make or replace one of the agent's files, with exactly this text in UTF-8.

        Raises:
            WorkspaceError: The path is read-only, is a folder or leads outside.
        """
        if not isinstance(text, str):
            raise TypeError(f"write takes text, not {type(text).__name__}.")
        data = text.encode()
        if len(data) > MAX_FILE_BYTES:
            raise WorkspaceError(f"The text for {path} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")

        def write(view: View) -> None:
            with view.tools.locate(os.fspath(path)) as real:
                view.write(real, data)

        await self._for_your_code(agent, write)

    async def run(self, agent: Agent, command: str) -> CommandResult:
        """Run a shell command on the agent's files, and keep what it changes. A journal replays it.

        Raises:
            WorkspaceError: There is no sandbox, or the store cannot be used.
        """
        result = await self._run(agent, command)
        await agent.note(
            "command", command=command, status=result.status, output=shortened(result.output, _LONGEST_NOTE)
        )
        return result

    async def diff(self, agent: Agent) -> str:
        """What the agent has changed, as a patch that `git apply` takes. Ignored files are left out."""
        snapshot = _checked(agent).state.get(self._key)
        if snapshot is None:
            return ""
        return await self._in_thread(lambda opened: self._patch(opened, str(snapshot)))

    def _patch(self, opened: OpenStore, snapshot: str) -> str:
        return opened.snapshots.patch(snapshot, opened.checkout_of(self._settings.root).prefix)

    async def apply(self, agent: Agent) -> list[str]:
        """Write what the agent has changed into the folder, and return those paths. It then has no change.

        A file that is already right counts as done, so after a kill, applying again finishes the work.

        Raises:
            WorkspaceError: One of those files has also changed in the folder, or a new link would lead
                outside it, or the agent is a speculative fork. Nothing was written.
        """
        if _checked(agent).speculative:
            raise WorkspaceError(
                "This fork is one attempt of several, and may be thrown away, so its changes cannot be "
                "applied. Apply those of the agent that ran the flow, once the flow has ended."
            )
        async with _turn_of(agent):
            snapshot = agent.state.get(self._key)
            if snapshot is None:
                return []

            async def apply() -> list[str]:
                return await self._in_thread(
                    lambda opened: _applying.apply(opened, self._settings.root, snapshot)
                )

            try:
                paths = await recorded(["workspace", "apply", str(self._settings.root), snapshot], apply)
            finally:
                for outermost in action_ids()[:1]:
                    self._readings.pop(outermost, None)
            del agent.state[self._key]
            return paths

    async def _in_thread(self, work: Callable[[OpenStore], T]) -> T:
        return await in_thread(self._settings.store, lambda opened, _: work(opened))

    async def _snapshot_of(self, agent: Agent) -> str:
        """The agent's own snapshot, or the folder as it is if the agent has changed nothing that counts."""
        if self._key not in agent.state:
            return await self._read_folder()
        own = str(agent.state[self._key])

        def describe(opened: OpenStore) -> tuple[str, bool]:
            return opened.snapshots.load(own).base.id, bool(opened.snapshots.visible_changes(own))

        base, has_changes = await self._in_thread(describe)
        reading = base if has_changes else await self._read_folder()
        if reading == base:
            return own
        del agent.state[self._key]  # It had only caches and build products, which are now out of date.
        return reading

    async def _read_folder(self) -> str:
        """The reading of the folder that the outermost action has."""
        outermost = next(iter(action_ids()), None)

        def read_once(opened: OpenStore) -> str:
            with self._reading:
                known = self._readings.get(outermost or "")
                reading = known or opened.reader_of(self._settings.root).read(self._settings.skipped())
                return self._share(outermost, reading)

        async def read() -> str:
            return self._readings.get(outermost or "") or await self._in_thread(read_once)

        # A resumed run must go on from the same reading, even if it had begun to apply its changes.
        reading = await recorded(["workspace", "folder", self._settings.describe()], read, repeatable=True)
        self._share(outermost, reading)
        return reading

    def _share(self, outermost: str | None, reading: str) -> str:
        if outermost is not None:
            self._readings.setdefault(outermost, reading)
            while len(self._readings) > _MOST_READINGS:
                self._readings.popitem(last=False)
        return reading

    async def _on_view(self, agent: Agent, work: Callable[[View], T]) -> T:
        """Do `work` on the agent's files, and keep what it changes."""
        async with _turn_of(agent):
            before = await self._snapshot_of(agent)
            output = agent.state.get(f"{self._key}:output")

            def work_on_view(opened: OpenStore) -> tuple[T, str]:
                with view_of(opened, self._settings, before) as view:
                    view.output = output
                    return work(view), view.snapshot

            result, after = await self._in_thread(work_on_view)
            await self._move(agent, before, after)
        return result

    async def _for_your_code(self, agent: Agent, work: Callable[[View], T]) -> T:
        try:
            return await self._on_view(agent, work)
        except ToolError as error:
            raise WorkspaceError(str(error).removesuffix(" Use list_directory to see what does.")) from None

    async def _run(self, agent: Agent, command: str) -> CommandResult:
        if not isinstance(command, str):
            raise TypeError(f"A command is one text for the shell, not {type(command).__name__}.")
        if "\0" in command or len(os.fsencode(command)) > _LONGEST_COMMAND:
            raise ValueError(f"A command has no NUL, and at most {_LONGEST_COMMAND:,} bytes. Write a script.")
        settings = self._settings
        async with _turn_of(agent):
            before = await self._snapshot_of(agent)

            async def run() -> list[Any]:
                ran = await in_thread(
                    settings.store, lambda opened, stop: run_command(opened, settings, before, command, stop)
                )
                return list(ran)

            key = ["workspace", "command", settings.describe(), before, command]
            status, output, after = await recorded(key, run)
            try:
                await self._move(agent, before, after)
            except MissingSnapshotError:  # The record has outlived the store, as on a new CI machine.
                if settings.network or settings.sandbox is None:
                    raise
                status, output, after = await run()
                await self._move(agent, before, after)
        return CommandResult(status, output)

    async def _run_for_model(self, agent: Agent, command: str, longest: int) -> CommandResult:
        """Run it, and keep an output of over `longest` characters where the model can read it."""
        result = await self._run(agent, command)
        if len(result.output) > longest:

            def keep(opened: OpenStore) -> str:
                with opened.store.importing() as blobs:
                    blob = blobs.add_blob(result.output.encode())
                    blobs.finish()
                return blob

            agent.state[f"{self._key}:output"] = await self._in_thread(keep)
        return result

    async def _move(self, agent: Agent, before: str, after: str) -> None:
        """Give the agent the snapshot `after`, and show observers its patch."""
        if after == before:
            return

        def describe(opened: OpenStore) -> tuple[str, bool]:
            return self._patch(opened, after), opened.snapshots.is_reading(after)

        patch, is_unchanged = await self._in_thread(describe)
        await agent.note("patch", snapshot=after, patch=shortened(patch, _LONGEST_NOTE))
        if is_unchanged:
            agent.state.pop(self._key, None)
        else:
            agent.state[self._key] = after


def _checked(agent: Agent) -> Agent:
    if not isinstance(agent, Agent):
        raise TypeError(f"The first argument is the agent whose files are meant, not {type(agent).__name__}.")
    return agent


def _turn_of(agent: Agent) -> anyio.Lock:
    return _turns.setdefault(_checked(agent), anyio.Lock())


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _patterns(given: str | Iterable[str], root: Path) -> tuple[str, ...]:
    patterns = tuple([given] if isinstance(given, str) else given)
    if not all(isinstance(each, str) and each.strip("/") for each in patterns):
        raise TypeError(f'read_only takes patterns such as "tests/**", not {given!r:.80}.')
    return tuple(
        each.replace(f"{root}/", "/", 1) if each.startswith(f"{root}/") else each for each in patterns
    )


def _shared(given: StrPath | Iterable[StrPath], root: Path) -> tuple[Path, ...]:
    paths = []
    for each in [given] if isinstance(given, str | os.PathLike) else given:
        path = Path(os.path.abspath(os.path.expanduser(each)))
        path = _real(path.parent) / path.name
        if not path.exists() or path == root:
            raise ValueError(
                f"shared takes existing files and folders besides the root, and not {str(path)!r}."
            )
        paths.append(path)
    return tuple(paths)
