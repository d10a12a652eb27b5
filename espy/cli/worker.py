"""`espy worker`: run a batch's items for a Temporal server."""

from __future__ import annotations

import argparse
import os
import signal
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from espy.cli.targets import load_model, load_object

if TYPE_CHECKING:
    from temporalio.client import Client

    from espy import Agent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, needs_temporal=True)
    parser.add_argument("--concurrency", type=int, default=16, metavar="N", help="items at once (default 16)")


def add_shared_arguments(parser: argparse.ArgumentParser, *, needs_temporal: bool) -> None:
    """The arguments that `espy batch` has too."""
    parser.add_argument("action", metavar="FILE.py:NAME", help="an `async def solve(agent, item)`")
    parser.add_argument(
        "--cache", metavar="PATH", help="reuse the model replies in this file, and add to them"
    )
    add_agent_arguments(parser)
    add_temporal_arguments(parser, required=needs_temporal)


def add_agent_arguments(parser: argparse.ArgumentParser, *, many_models: bool = False) -> None:
    agent = parser.add_argument_group("the agent")
    about = "PROVIDER:NAME, local, or FILE.py:NAME"
    if many_models:
        agent.add_argument("-m", "--model", action="append", help=f"{about}; repeat it to compare models")
    else:
        agent.add_argument("-m", "--model", help=about)
    agent.add_argument("--agent", metavar="FILE.py:NAME", help="an Agent, or a function that returns one")
    agent.add_argument("-s", "--system", metavar="TEXT", help="the system prompt")


def add_temporal_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    server = parser.add_argument_group(
        "Temporal", "The API key and certificates come from TEMPORAL_API_KEY and TEMPORAL_TLS_*."
    )
    server.add_argument("--temporal", metavar="HOST:PORT", required=required, help="the server")
    server.add_argument("--namespace", metavar="NAME", help="default: TEMPORAL_NAMESPACE, or `default`")
    server.add_argument("--task-queue", metavar="NAME", help="default: espy-FILE.py:NAME")
    server.add_argument("--tls", action=argparse.BooleanOptionalAction, help="default: on with an API key")


def check_temporal_arguments(args: argparse.Namespace) -> None:
    """Refuse the arguments that would have no effect, in a command that may or may not use Temporal."""
    if args.temporal is not None and (args.model or args.agent or args.system):
        raise ValueError("With --temporal the workers have the agent. Give -m, --agent and --system to them.")
    if args.temporal is None and (args.namespace or args.task_queue or args.tls is not None):
        raise ValueError("--namespace, --task-queue and --tls need --temporal HOST:PORT.")


def cache_of(args: argparse.Namespace) -> AbstractContextManager[None]:
    from espy import cache

    return cache(args.cache) if args.cache else nullcontext()


def load_action(args: argparse.Namespace) -> tuple[Any, str]:
    """The action, and its name, which is the same wherever its file lies."""
    from espy.batch.item import name_of

    action = load_object(args.action)
    name_of(action)
    return action, os.path.basename(args.action)


def load_agent(args: argparse.Namespace) -> Agent:
    from espy import Agent

    model = load_model(args.model)
    if args.agent is None:
        return Agent(args.system, model)
    found = load_object(args.agent)
    agent = found() if callable(found) else found
    if not isinstance(agent, Agent):
        raise ValueError(f"--agent {args.agent} must be an Agent, or return one, not {type(agent).__name__}.")
    agent = agent.fork()
    agent.model = model or agent.model
    agent.system = args.system or agent.system
    return agent


async def connect(args: argparse.Namespace) -> Client:
    from espy import temporal

    return await temporal.connect(args.temporal, namespace=args.namespace, tls=args.tls)


def run(args: argparse.Namespace) -> int:
    import asyncio

    import anyio

    from espy.temporal import run_worker

    action, name = load_action(args)
    agent = load_agent(args)

    async def serve() -> None:
        client = await connect(args)
        with anyio.CancelScope() as scope:
            loop = asyncio.get_running_loop()

            def stop(number: int, _: object) -> None:
                signal.signal(number, signal.SIG_DFL)  # A second one ends the worker at once.
                loop.call_soon_threadsafe(scope.cancel)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, stop)
            await run_worker(
                action,
                client,
                agent=agent,
                concurrency=args.concurrency,
                task_queue=args.task_queue,
                name=name,
            )

    with cache_of(args):
        asyncio.run(serve())
    return 0
