"""`espy serve`: put agents behind a port, or on stdio."""

from __future__ import annotations

import argparse
import asyncio
import inspect
import ipaddress
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, redirect_stdout, suppress
from typing import Any

from espy import Agent
from espy.cli.targets import load_model, load_object
from espy.cli.terminal import say
from espy.conversations import Conversations
from espy.providers.local.server import check_installed

KEY_VARIABLE = "ESPY_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"If {KEY_VARIABLE} is set, clients must send it as their API key."
    add = parser.add_argument
    add(
        "agents",
        nargs="*",
        metavar="FILE.py:NAME",
        help="an Agent, a dict of them, or a function that gives one (default: a plain agent named espy)",
    )
    add("-m", "--model", help="PROVIDER:NAME, local, or FILE.py:NAME, in place of each agent's model")
    add("-s", "--system", metavar="TEXT", help="the system prompt, in place of each agent's")
    add("--trigger", action="append", default=[], help="a trigger that clients may name; may be repeated")
    add("--vote", metavar="N", type=int, help="offer NAME+vote, which keeps the commonest of N answers")
    add("--stdio", action="store_true", help="speak MCP on stdin and stdout, and open no port")
    add = parser.add_argument_group("the chat page and its threads").add_argument
    add(
        "--store",
        metavar="DATABASE",
        help="a SQLite file or a postgresql:// URL that keeps the threads (default: a temporary file)",
    )
    add("--approvals", action="store_true", help="let every caller approve or deny a pending tool call")
    add = parser.add_argument_group("the port").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")
    add("--port", type=int, default=8000, metavar="N", help="default 8000; 0 picks a free one")
    add("--no-key", action="store_true", help="listen beyond loopback even though there is no key")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name by which clients reach the server, or * for any; may be repeated",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a web page's origin that may use the server; may be repeated",
    )
    add(
        "--drain",
        type=int,
        default=30,
        metavar="SECONDS",
        help="how long running requests get to finish after SIGTERM (default 30)",
    )


def run(args: argparse.Namespace) -> int:
    import espy.serve  # noqa: F401, I001  A missing extra is reported before a user's file runs.
    from uvicorn.loops.auto import auto_loop_factory

    if args.stdio and (args.store or args.approvals):
        raise ValueError("--store and --approvals are for the chat page, which --stdio does not serve.")
    if not args.stdio:
        _check_address(args)
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", level=logging.WARNING)
    logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:  # It is uvloop, except on Windows.
        runner.run(_serve(args))
    return 0


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """When the drain ends, uvicorn says how many requests it cancels, and then logs each as a crash."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _check_address(args: argparse.Namespace) -> None:
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port takes a number from 0 to 65535, not {args.port}.")
    if not (_is_loopback(args.host) or args.no_key or KEY_VARIABLE in os.environ):
        raise ValueError(
            f"Anyone who can reach {args.host or 'this machine'} could use your agents and pay with your "
            f"keys. Set {KEY_VARIABLE}, or pass --no-key if something else keeps them out."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _serve(args: argparse.Namespace) -> None:
    from espy.serve._mcp import serve_stdio
    from espy.serve._service import Service

    async with AsyncExitStack() as stack:
        with redirect_stdout(sys.stderr):  # A user's file may print, and stdout may be the wire.
            agents = await _load_agents(args, stack)
        triggers = _triggers(args, agents)
        if args.stdio:
            await serve_stdio(Service(agents, triggers))
        else:
            await _serve_port(args, agents, triggers, await _open_store(args.store, stack))


async def _open_store(database: str | None, stack: AsyncExitStack) -> Conversations:
    if database is None:
        database = os.path.join(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="espy-")), "threads.db"
        )
    conversations = Conversations(database)
    stack.callback(conversations.close)
    await conversations.pending()  # A database that cannot be used is reported now, and not at each request.
    return conversations


async def _load_agents(args: argparse.Namespace, stack: AsyncExitStack) -> dict[str, Agent]:
    model = load_model(args.model)
    agents = {} if args.agents else {"espy": Agent(None, model)}
    for target in args.agents:
        for name, agent in (await _agents_at(target, stack)).items():
            if name in agents:
                raise ValueError(f"Two agents are named {name!r}. Give one of them another name=.")
            agents[name] = agent.fork()
    for agent in agents.values():
        agent.model = model or agent.model
        agent.system = args.system or agent.system
        if agent.model.name.startswith("local:"):
            check_installed()  # Otherwise the server would start, and then fail every request.
    return agents


async def _agents_at(target: str, stack: AsyncExitStack) -> Mapping[str, Agent]:
    found: Any = load_object(target)
    if callable(found):
        found = found()
    if isinstance(found, AbstractAsyncContextManager):  # It may hold an MCP toolkit open, for example.
        found = await stack.enter_async_context(found)
    elif inspect.isawaitable(found):
        found = await found
    if isinstance(found, Agent):
        return {found.name or target.rpartition(":")[2]: found}
    if isinstance(found, Mapping) and all(isinstance(each, Agent) for each in found.values()):
        return found
    raise ValueError(f"{target} must be an Agent or a dict of them, or give one; not {type(found).__name__}.")


def _triggers(args: argparse.Namespace, agents: dict[str, Agent]) -> list[str | int]:
    """The triggers to offer. With `--vote`, this adds that listener to each agent."""
    from espy._agent.agent import listeners_of

    keys = {listener.key for agent in agents.values() for listener in listeners_of(agent)}
    numbers = {str(key): key for key in keys if isinstance(key, int)}
    triggers: list[str | int] = [numbers.get(word, word) for word in args.trigger]
    if args.vote is None:
        return triggers
    if args.vote < 1:
        raise ValueError(f"--vote takes a whole number above 0, not {args.vote}.")
    if "vote" in keys:
        raise ValueError("An agent already has a listener for 'vote'. Offer it with --trigger vote.")
    from espy._agent.handoff import reachable_tools
    from espy.flows import SelfConsistency

    for agent in agents.values():
        risky = [tool.name for tool in reachable_tools(agent) if not tool.repeatable]
        if risky:
            raise ValueError(
                f"--vote would run {', '.join(risky)} once for each sample. Leave out --vote, or mark the "
                "tool @tool(repeatable=True) if running it twice is harmless."
            )
        agent.around("vote", SelfConsistency(args.vote))
    return [*triggers, "vote"]


async def _serve_port(
    args: argparse.Namespace, agents: dict[str, Agent], triggers: list[str | int], store: Conversations
) -> None:
    import uvicorn

    from espy.serve import create_app
    from espy.serve._guard import LOOPBACK_HOSTS

    every_address = args.host in ("", "0.0.0.0", "::")
    hosts = [*LOOPBACK_HOSTS, *args.allow_host, *([] if every_address else [args.host])]
    key = os.environ.get(KEY_VARIABLE)
    app = create_app(
        agents,
        triggers=triggers,
        api_key=key,
        hosts=hosts,
        origins=args.allow_origin,
        conversations=store,
        may_approve=lambda request, call: args.approvals,
    )
    _allow_more_open_files()
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=args.drain
    )
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.should_exit = True

    with _listen(args.host, args.port) as listener, ExitStack() as handlers:
        # After draining, uvicorn raises the signal again. By default that would end the process before
        # the agents' context managers have closed.
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.signal(number, stop))
        host = f"[{args.host}]" if ":" in args.host else args.host
        port = listener.getsockname()[1]
        say(f"serving {', '.join(agents)} at http://{host}:{port} (/v1, /agui and /mcp)")
        say(f"to chat, open http://{'localhost' if every_address else host}:{port}/")
        if every_address and not args.allow_host:
            say("clients on other machines are refused until --allow-host gives the name that they use")
        await server.serve([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such address"
        raise ValueError(f"Cannot listen on {host} port {port}: {reason}. Change --host or --port.") from None
    # Accepted connections inherit this. Without it, each small write could wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_more_open_files() -> None:
    """Each stream holds two sockets, and a shell often allows only 1,024 files, or 256."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
