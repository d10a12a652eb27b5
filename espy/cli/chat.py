"""`espy chat`: a conversation in the terminal."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from espy import ActionCancelledError, Agent, CompletionModel, EspyError, File, Image, default_model
from espy._actions.react import MAX_STEPS
from espy.cli.answering import Answerer
from espy.cli.approving import on_interrupt
from espy.cli.keyboard import reading_lines
from espy.cli.options import add_agent_arguments, agent_options, attachments_of, check_price
from espy.cli.terminal import Hangup, describe, say
from espy.storage import locked

if TYPE_CHECKING:
    from espy.cli.workspace import ChatFiles

_HELP = (
    "Type while it works to steer it. Ctrl-C stops a reply, Ctrl-D or /exit leaves, /usage counts tokens, "
    "and \\ continues a line."
)
_COMMANDS = ("/exit", "/quit", "/help", "/usage")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent_arguments(parser)
    kept = parser.add_mutually_exclusive_group()
    kept.add_argument(
        "--session", metavar="FILE", type=Path, help="save the chat here after every turn, and resume it"
    )
    kept.add_argument(
        "--store", metavar="DATABASE", help="keep it in a SQLite file or at a postgresql:// URL"
    )
    parser.add_argument("--conversation", metavar="ID", help="its id in that store (default: default)")


def run(args: argparse.Namespace) -> int:
    if args.conversation is not None and args.store is None:
        raise ValueError("--conversation names a conversation in a store. Add --store FILE.")
    if args.read_only and args.workspace is None:
        raise ValueError("--read-only is for a workspace. Name a folder with --workspace.")
    return anyio.run(_chat, args)


async def _chat(args: argparse.Namespace) -> int:
    attached = attachments_of(args)
    files = None
    if args.workspace is not None:
        from espy.cli.workspace import ChatFiles

        files = ChatFiles(args)
    steps = MAX_STEPS if files is None else files.max_steps
    answerer = Answerer(votes=args.vote, confirm=True, verbose=args.verbose, max_steps=steps)
    async with AsyncExitStack() as stack:
        options = await agent_options(args, stack)
        options["listeners"] += answerer.listeners
        if args.session:
            args.session = args.session.expanduser().absolute()  # A tool may change the current folder.
            stack.enter_context(locked(args.session, "session"))  # Two chats would lose each other's turns.
        agent = _open(args.session, options)
        check_price(args, agent.model)
        if files is not None:
            await files.equip(agent)
        if args.store is not None:
            agent = await _open_stored(args, agent, stack)
        return await _Chat(agent, answerer, args.session, attached, files).run()


async def _open_stored(args: argparse.Namespace, agent: Agent, stack: AsyncExitStack) -> Agent:
    from espy.conversations import Conversations

    conversations = Conversations(args.store)
    stack.callback(conversations.close)
    id = "default" if args.conversation is None else args.conversation
    chat = await stack.enter_async_context(conversations.open(id, agent, timeout=2))
    if chat.messages:
        say(f"resumed {len(chat.messages)} messages with {chat.model.name}")
    return chat


def _open(session: Path | None, options: dict[str, Any]) -> Agent:
    if session is None or not session.exists() or (session.is_file() and not session.stat().st_size):
        return Agent(**options)
    agent = Agent.load(session, **options)
    if options["model"] is None and not isinstance(agent.model, CompletionModel):
        # Falling back to a provider's server could send it what was meant for a private one.
        if not os.environ.get("ESPY_MODEL"):
            raise ValueError(
                f"{session} was saved with {agent.model.name}, which had its own address or code, and those "
                "are never saved. Set the address's variable again, or choose a model with -m."
            )
        agent.model = default_model()
    say(f"resumed {len(agent.messages)} messages with {agent.model.name}")
    return agent


class _Chat:
    def __init__(
        self,
        agent: Agent,
        answerer: Answerer,
        session: Path | None,
        attached: list[Image | File],
        files: ChatFiles | None,
    ) -> None:
        self._files = files
        self._commands = (*_COMMANDS, *(files.commands if files else ()))
        self._help = f"{_HELP} {files.help}" if files else _HELP
        self._agent = agent
        self._answerer = answerer
        self._session = session
        self._attached = attached
        self._typed = sys.stdin.isatty()
        self._typed_ahead: deque[str | None] = deque()  # Commands that wait for the turn. `None` is Ctrl-D.

    async def run(self) -> int:
        self._save()  # A file that cannot be written is found before anything is paid for.
        if self._typed:
            with suppress(ImportError):
                import readline  # noqa: F401  Importing it gives input() line editing and history.
            say(self._help)
        with _leaving_on_hangup():
            if self._agent.pending:
                await self._turn(None)
            while True:
                text = self._read()
                if text is None or text.strip() in ("/exit", "/quit"):
                    if self._files is None or await self._files.may_leave(self._agent, can_stay=self._typed):
                        break
                elif self._files is not None and text.strip() in self._files.commands:
                    await self._run_command(self._files, text.strip())
                elif text.strip() == "/help":
                    say(self._help)
                elif text.strip() == "/usage":
                    used = self._agent.usage
                    cost = "price unknown" if used.cost is None else f"${used.cost:.4f}"
                    say(f"{used.requests} requests, {used.total_tokens:,} tokens, {cost}")
                elif text.strip():
                    await self._turn(text)
        self._save()
        return 0

    async def _run_command(self, files: ChatFiles, command: str) -> None:
        try:
            await self._agent.do_action(files.run, command)  # As an action, its change is stored at once.
        except EspyError as error:
            if not self._typed:
                raise
            say(f"error: {describe(error)}")
        self._save()

    def _read(self) -> str | None:
        """The next message, or `None` at the end of input. Nothing else runs, so it may block the loop."""
        if self._typed_ahead:
            return self._typed_ahead.popleft()
        lines: list[str] = []
        try:
            with on_interrupt(signal.default_int_handler):
                while not lines or lines[-1].endswith("\\"):
                    prompt = ("... " if lines else "> ") * self._typed
                    if not sys.stdout.isatty():  # input() would put its prompt among the answers.
                        print(prompt, end="", file=sys.stderr, flush=True)
                    lines.append(input(prompt * sys.stdout.isatty()).rstrip("\r"))
        except EOFError:
            print(end="\n" * self._typed, file=sys.stderr)
            if not lines:
                return None
        except KeyboardInterrupt:
            if not self._typed:
                raise
            print(file=sys.stderr)
            return ""
        return "\n".join(line.removesuffix("\\") for line in lines)

    async def _turn(self, text: str | None) -> None:
        before = len(self._agent.messages)
        if self._files is not None:
            self._files.remember(self._agent)
        try:
            try:
                with reading_lines(self._hear) if self._typed else nullcontext():
                    await self._answerer.answer(self._agent, text, self._attached if text else ())
            finally:
                self._save()
        except ActionCancelledError:
            if not self._typed:
                raise KeyboardInterrupt from None
            kept = len(self._agent.messages) > before
            say(f"stopped; {'its tool calls stay in the chat' if kept else 'the chat is as it was before'}")
        except Exception as error:
            # Stop if the input is not typed. Nobody can try again, and the next lines would build on a
            # missing turn.
            if not self._typed or isinstance(error, BrokenPipeError):
                raise
            say(f"error: {describe(error)}")
        if text and len(self._agent.messages) > before:
            self._attached = []

    def _hear(self, text: str | None) -> None:
        """Take a line that was typed while the agent works."""
        if text is None or text.strip() in self._commands:
            self._typed_ahead.append(text)
        elif text.strip() and self._answerer.can_be_steered:
            self._agent.steer(text)
        elif text.strip():
            self._typed_ahead.append(text)

    def _save(self) -> None:
        if self._session is not None:
            self._agent.save(self._session)


@contextmanager
def _leaving_on_hangup() -> Iterator[None]:
    """Unwind when the terminal closes or the process is told to end, so that a turn's tools get saved."""

    def leave(number: int, _: object) -> None:
        raise Hangup(128 + number)

    numbers = [getattr(signal, name) for name in ("SIGHUP", "SIGTERM") if hasattr(signal, name)]
    earlier = {number: signal.signal(number, leave) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
