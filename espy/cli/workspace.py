"""`--workspace`: attempts that end in a patch for `espy ask`, and the commands of `espy chat`."""

from __future__ import annotations

import argparse
import glob
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack

from espy import Agent, File, Image, StepLimitError, react
from espy.cli.answering import Answerer
from espy.cli.options import agent_options, check_price
from espy.cli.terminal import inert, say
from espy.flows import BestOfN
from espy.workspace import CommandResult, Workspace, WorkspaceError

MAX_STEPS = 100
_SYSTEM = (
    "You work on the project in the top folder, with the tools that you are given. Read a file before you "
    "change it, and change only what the task needs. When you are done, say briefly what you changed."
)
_LINES_OF_A_FAILED_CHECK = 20


def _workspace_of(args: argparse.Namespace) -> Workspace:
    project = Workspace(args.workspace, read_only=args.read_only)
    for pattern in args.read_only:
        folder, slash, _ = pattern.partition("/")
        if folder and slash and not glob.glob(folder, root_dir=os.path.expanduser(args.workspace)):
            say(f"--read-only {pattern} matches nothing yet, as there is no {folder} in {args.workspace}")
    return project


async def _equip(agent: Agent, project: Workspace) -> None:
    """Give the agent the tools. A folder or a sandbox that won't do is found before anything is paid."""
    agent.tools.extend(project)
    agent.system = agent.system or _SYSTEM
    await project.diff(agent)  # A stored conversation's snapshot may be gone.
    tried = await project.run(Agent(None, agent.model), ":")
    if tried.status:
        raise WorkspaceError(f"The sandbox cannot run a command: {tried.output:.300}")


def _show_patch(patch: str) -> None:
    if sys.stdout.isatty():
        print(inert(patch), end="", flush=True)
    else:  # Whatever the locale, `git apply` needs the very bytes.
        sys.stdout.flush()
        sys.stdout.buffer.write(patch.encode())
        sys.stdout.buffer.flush()


async def _apply(agent: Agent, project: Workspace) -> None:
    paths = await project.apply(agent)
    say(f"applied the changes to {len(paths):,} {'file' if len(paths) == 1 else 'files'}")


class _Attempts:
    """A flow that makes attempts until one passes the check.

    Attributes:
        checks: How the check went for each attempt, by its fork.
    """

    def __init__(self, project: Workspace, check: str, tries: int) -> None:
        self._project = project
        self._check = check
        self._tries = tries
        self._numbers: dict[Agent, int] = {}
        self.checks: dict[Agent, CommandResult] = {}

    async def attempts(self, agent: Agent) -> str:
        return await BestOfN(self._tries, self.check, self.attempt, enough=1)(agent)

    def label_of(self, fork: Agent) -> str:
        return f"attempt {self._numbers[fork]}: " if fork in self._numbers else ""

    async def attempt(self, fork: Agent) -> str:
        self._numbers[fork] = len(self._numbers) + 1
        say(f"attempt {self._numbers[fork]} of {self._tries} begins")
        try:
            return await react(fork, max_steps=MAX_STEPS)
        except StepLimitError:  # Its files may be right all the same, and the other attempts must go on.
            say(f"{self.label_of(fork)}stopped after {MAX_STEPS} steps")
            return ""

    async def check(self, fork: Agent, answer: str) -> bool:
        result = self.checks[fork] = await self._project.run(fork, self._check)
        verdict = f"failed the check, with status {result.status}" if result.status else "passed the check"
        say(f"{self.label_of(fork)}{verdict}")
        return not result.status


async def ask_in_workspace(args: argparse.Namespace, text: str, attached: Sequence[Image | File]) -> int:
    if args.vote or args.recipe:
        raise ValueError("--workspace picks an attempt by --check, so it takes neither --vote nor --recipe.")
    if (args.tries and args.check is None) or (args.check is not None and not args.check.strip()):
        raise ValueError('Attempts are told apart by a command, such as --check "pytest -q". Give one.')
    project = _workspace_of(args)
    flow = _Attempts(project, args.check, args.tries or 1) if args.check else None
    answerer = Answerer(
        votes=None,
        confirm=args.confirm,
        verbose=args.verbose,
        flow=flow and flow.attempts,
        max_steps=MAX_STEPS,
        out=sys.stderr,
    )
    if flow is not None:
        answerer.label_of = flow.label_of
        text = f"{text}\n\nThe work is done when this command succeeds: {args.check}"
    async with AsyncExitStack() as stack:
        options = await agent_options(args, stack)
        options["listeners"] += answerer.listeners
        agent = Agent(**options)
        check_price(args, agent.model)
        await _equip(agent, project)
        await answerer.answer(agent, text, attached)
        if flow is not None and all(result.status for result in flow.checks.values()):
            ending = list(flow.checks.values())[-1].output.splitlines()[-_LINES_OF_A_FAILED_CHECK:]
            say(f"no attempt passed, so there is no patch.{' The last check ended:' * bool(ending)}")
            print(*map(inert, ending), sep="\n", end="\n" * bool(ending), file=sys.stderr)
            return 1
        patch = await project.diff(agent)
        _show_patch(patch)
        if not patch:
            say("no file was changed")
        if args.apply:
            await _apply(agent, project)
    return 0


class ChatFiles:
    """The workspace of a chat, and its commands."""

    commands = ("/diff", "/apply", "/undo")
    help = "/diff shows its changes, /apply writes them to the folder, and /undo takes back the last turn."
    max_steps = MAX_STEPS

    def __init__(self, args: argparse.Namespace) -> None:
        self._project = _workspace_of(args)
        self._is_kept = bool(args.session or args.store)
        self._before_turns: list[Agent] = []
        self._warned_of = ""

    async def equip(self, agent: Agent) -> None:
        await _equip(agent, self._project)

    def remember(self, agent: Agent) -> None:
        """Call this before each turn."""
        if not self._before_turns or self._before_turns[-1].messages != agent.messages:
            self._before_turns.append(agent.fork())

    async def run(self, agent: Agent, command: str) -> None:
        if command == "/diff":
            patch = await self._project.diff(agent)
            _show_patch(patch)
            if not patch:
                say("no file has changed")
        elif command == "/apply":
            await _apply(agent, self._project)
            self._before_turns.clear()
        else:
            self._undo(agent)

    def _undo(self, agent: Agent) -> None:
        while self._before_turns:
            earlier = self._before_turns.pop()
            if earlier.messages != agent.messages:  # A turn that failed has left nothing to take back.
                agent.adopt(earlier)
                say("took back the last turn, with its changes to the files")
                return
        say("there is no turn to take back since the chat was opened or its changes were applied")

    async def may_leave(self, agent: Agent, *, can_stay: bool) -> bool:
        """Changes that would be lost are first given one warning."""
        patch = "" if self._is_kept else await self._project.diff(agent)
        if not patch or patch == self._warned_of:
            return True
        self._warned_of = patch
        say(f"its changes were not applied{'. Use /apply, or leave again to drop them' * can_stay}")
        return not can_stay
