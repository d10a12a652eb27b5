"""Cancels work at a random await, in the way that is native to the event loop."""

import asyncio

import anyio
import sniffio


async def run_until(signal, work, chance):
    """Run `work`, and cancel it a few turns of the loop after `signal` is set. Say whether it finished."""
    turns = chance.choice([0, 1, 2, 3, chance.randrange(40)])
    is_repeated = chance.random() < 0.3

    async def cancel_with(cancel):
        await signal.wait()
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        while cancel() and is_repeated:  # As a second timeout would, while the first is being cleaned up.
            await anyio.lowlevel.checkpoint()

    if sniffio.current_async_library() == "trio":
        async with anyio.create_task_group() as group:
            with anyio.CancelScope() as scope:
                group.start_soon(cancel_with, scope.cancel)
                await work()
            group.cancel_scope.cancel()
        return not scope.cancelled_caught

    task = asyncio.create_task(work())
    canceller = asyncio.create_task(cancel_with(task.cancel))
    await asyncio.wait([task])
    canceller.cancel()
    if not task.cancelled():
        task.result()
    return not task.cancelled()
