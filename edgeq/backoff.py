"""How long to wait before trying something again."""

import random


def backoff(failures: int, first: float = 1.0, most: float = 60.0, jitter: float = 0.3) -> float:
    """Seconds, up to `jitter` of which are left out, so that a fleet does not act in step."""
    return min(first * 3.0 ** min(failures - 1, 20), most) * random.uniform(1 - jitter, 1)
