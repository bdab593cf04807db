"""Timing rivals side by side."""

import math
import statistics
import timeit
from collections.abc import Callable, Iterable
from typing import NamedTuple

ROUNDS = 9


class Ratio(NamedTuple):
    overall: float
    lowest: float
    highest: float


def interleaved(
    timers: dict[str, Callable[[int], float]], seeds: Iterable[int]
) -> dict[str, list[float]]:
    """Give each seed to every timer before the next seed, so that a drift hits all of them alike.

    The order is reversed each time, so that no timer always runs earlier than another.
    """
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for seed in seeds:
        for name in order:
            seconds[name].append(timers[name](seed))
        order.reverse()
    return seconds


def paired_ratio(ours: list[float], theirs: list[float]) -> Ratio:
    """The ratio of the total times, and the range of the ratios of single passes.

    A median or a fastest pass would leave out the few passes in which an allocator has to grow.
    """
    overall = sum(ours) / sum(theirs)
    if math.isnan(overall):
        return Ratio(math.nan, math.nan, math.nan)
    by_pass = [our / their for our, their in zip(ours, theirs, strict=True)]
    return Ratio(overall, min(by_pass), max(by_pass))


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
