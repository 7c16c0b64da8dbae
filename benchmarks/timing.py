"""Times calls that are queued back to back, taking the contenders in turn."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def seconds_for(call: Callable[[], Any], wait: Callable[[Any], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    wait(result)
    return (time.perf_counter() - start) / repeats


def microseconds(
    calls: dict[str, Callable[[], Any]],
    wait: Callable[[Any], Any],
    rounds: int = 7,
    round_seconds: float = 0.02,
    typical: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """The typical round of each call. Taking turns spreads any drift over all of them."""
    repeats = {}
    for name, call in calls.items():
        # A round's last wait is shared among its calls, so a slow probe would bias the time.
        probe = min(seconds_for(call, wait) for _ in range(3))
        repeats[name] = max(1, min(300, round(round_seconds / probe)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        # A call is slower right after a heavy one, so none keeps its place in the order.
        for name in reversed(calls) if turn % 2 else calls:
            times[name].append(seconds_for(calls[name], wait, repeats[name]))
    return {name: typical(found) * 1e6 for name, found in times.items()}
