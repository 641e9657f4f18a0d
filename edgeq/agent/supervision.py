"""Keeps a part of the agent running, so that its failure is reported and never ends serving."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import count

from edgeq.agent.board import Board
from edgeq.agent.faults import reason_for
from edgeq.backoff import backoff
from edgeq.errors import EdgeqError
from edgeq.ota.messages import Reason

log = logging.getLogger(__name__)

_STEADY = 60.0  # seconds after which a part that runs again counts as well


async def supervised(board: Board, part: str, work: Callable[[], Awaitable[None]]) -> None:
    """Runs `work` until it returns."""
    for failures in count(1):
        try:
            await work()
            return
        except Exception as error:
            reason = reason_for(error)
            log.error("%s: %s", part, error, exc_info=not isinstance(error, EdgeqError | OSError))
            board.report(part, Reason(reason.code, f"{part} failed: {reason.text}"), _STEADY)
        await asyncio.sleep(backoff(failures, most=_STEADY / 2))
