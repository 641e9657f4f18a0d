"""How the agent's tasks wait."""

import asyncio
from contextlib import suppress


async def until(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait for the event, for at most that long, and say whether it came."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def cancel(task: asyncio.Task[None] | None) -> None:
    """End a task, and wait while it tidies up."""
    if task:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()  # a fault in it is a fault in its owner
