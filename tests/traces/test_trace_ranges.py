import random

import pytest

from gpuheap.trace.ranges import DisjointRanges


@pytest.mark.parametrize(("start", "end"), [(100, 200), (0, 101), (199, 300), (120, 130), (0, 300)])
def test_overlap_names_the_range_that_was_there(start, end):
    ranges = DisjointRanges()
    ranges.add(100, 200)
    assert ranges.add(start, end) == 100


def test_ranges_may_touch():
    ranges = DisjointRanges()
    assert [ranges.add(100, 200), ranges.add(0, 100), ranges.add(200, 300)] == [None] * 3


def test_ranges_agree_with_a_set_of_addresses_while_growing_and_draining():
    chance = random.Random(1)
    ranges, live, taken = DisjointRanges(), [], set()
    for share_of_adds in (0.9, 0.1, 0.9):
        for _ in range(10_000):
            if not live or chance.random() < share_of_adds:
                start = chance.randrange(50_000)
                span = range(start, start + chance.randint(1, 12))
                added = ranges.add(span.start, span.stop) is None
                assert added == taken.isdisjoint(span)
                if added:
                    live.append(span)
                    taken.update(span)
            else:
                span = live.pop(chance.randrange(len(live)))
                ranges.remove(span.start)
                taken.difference_update(span)
