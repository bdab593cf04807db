"""Timing rivals side by side."""

import statistics
import timeit
from collections.abc import Callable

ROUNDS = 9


def medians(timers: dict[str, Callable[[], float]], count: int = ROUNDS) -> dict[str, float]:
    """Run the timers in rotation. The first round only warms up."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(1 + count)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in timers}


def nanoseconds_each(
    statements: dict[str, str], names: dict[str, object], repeats: int = 50000
) -> dict[str, float]:
    def timer(statement: str) -> Callable[[], float]:
        return lambda: timeit.timeit(statement, globals=names, number=repeats) / repeats * 1e9

    return medians({who: timer(statement) for who, statement in statements.items()})
