"""Out-of-memory errors in a row are cheap, and garbage that holds blocks is collected even so."""

import gc
import itertools
import sys
from types import SimpleNamespace

import pytest

from gpuheap._base.nvml import started_nvml
from gpuheap._memory import pressure, shortage
from support.processes import output_of

# In a process of its own, since other tests' threads would change the census. Its clock moves only
# with full collections and censuses, and so slowly that no streak ends.
SETUP = """
        import gc, types, gpuheap
        from gpuheap._memory import pressure
        censuses, census_seconds, take_census = 0, 0, gpuheap._core.take_census

        def counted_census():
            global censuses
            censuses += 1
            return take_census()

        def clock():
            return 0.02 * gc.get_stats()[2]["collections"] + census_seconds * censuses

        gpuheap._core.take_census = counted_census
        pressure.time = types.SimpleNamespace(monotonic=clock)
        heap = gpuheap.Heap(limit="8MiB", driver="host")
        kept = []

        def fits(keep=lambda error: None):
            try:
                heap.alloc("4MiB")
            except MemoryError as error:
                keep(error)
                return False
            return True

        def cycle():
            made = [heap.alloc("6MiB")]
            made.append(made)
            return made

        def in_a_cycle(error):
            error.cycle = error
"""


@pytest.mark.parametrize(
    ("keep", "most"), [("lambda error: None", 4), ("in_a_cycle", 4), ("kept.append", 10)]
)
def test_few_of_many_errors_pay_for_a_full_collection(keep, most):
    program = f"""{SETUP}
        ballast, before = cycle(), gc.get_stats()[2]["collections"]
        assert not any(fits({keep}) for _ in range(100))
        print(gc.get_stats()[2]["collections"] - before)
    """
    assert 1 <= int(output_of(program)) <= most


def test_few_of_many_errors_pay_for_a_slow_census():
    program = f"""{SETUP}
        ballast, census_seconds = cycle(), 0.03
        assert not any(fits() for _ in range(100))
        print(censuses)
    """
    assert 1 <= int(output_of(program)) <= 5


@pytest.mark.parametrize("setting", ["gc.disable()", "gc.set_threshold(0)"])
def test_collector_that_is_turned_off_stays_off(setting):
    assert output_of(f"{SETUP}\n        {setting}; cycle(); print(fits())") == "False"


@pytest.mark.parametrize("setting", ["pass", "gc.freeze()"])
def test_old_cycle_that_is_dropped_between_two_errors_is_collected_at_once(setting):
    program = f"""{SETUP}
        {setting}
        ballast, state = cycle(), (gc.isenabled(), gc.get_freeze_count() > 0)
        for turn in range(40):
            if turn == 30:
                ballast = None
            if fits():
                break
        print(turn, state == (gc.isenabled(), gc.get_freeze_count() > 0))
    """
    assert output_of(program) == "30 True"


def test_collection_for_cupy_finds_a_cycle_while_the_census_keeps_changing():
    program = f"""{SETUP}
        heap.on_pressure(lambda _: pressure.collector.collect())
        ballast = cycle()
        for turn in range(40):
            if turn == 30:
                ballast = None
            if fits(kept.append):
                break
        print(turn)
    """
    assert output_of(program) == "30"


def test_blocks_that_only_an_earlier_errors_traceback_holds_are_collected():
    program = f"""{SETUP}
        def step():
            activations = heap.alloc("6MiB")
            try:
                heap.alloc("4MiB")
            except MemoryError as error:
                failure = error
                return "refused the second"
        print(*{{step() for _ in range(30)}})
    """
    assert output_of(program) == "refused the second"


def test_object_that_is_closed_into_a_cycle_after_the_errors_is_collected():
    program = f"""{SETUP}
        ballast = [heap.alloc("6MiB")]
        assert not any(fits() for _ in range(30))
        ballast.append(ballast)
        del ballast
        print(fits())
    """
    assert output_of(program) == "True"


def full_collections():
    return gc.get_stats()[2]["collections"]


def test_errors_that_are_far_apart_each_get_a_collection(monkeypatch):
    ticks = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: float(next(ticks) // 3))  # Three readings an error.
    monkeypatch.setattr(pressure, "time", clock)
    collector, before = pressure._Collector(), full_collections()
    for _ in range(5):
        collector.collect()
    assert full_collections() == before + 5


def test_nvml_is_started_once_and_asked_again_only_when_the_use_changes(monkeypatch):
    starts, queries = [], []
    nvml = SimpleNamespace(
        NVMLError=RuntimeError,
        nvmlInit=lambda: starts.append(True),
        nvmlDeviceGetHandleByPciBusId=queries.append,
        nvmlDeviceGetComputeRunningProcesses=lambda _: [SimpleNamespace(pid=1, usedGpuMemory=5)],
        nvmlDeviceGetGraphicsRunningProcesses=lambda _: [],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    started_nvml.cache_clear()
    try:
        shares = [shortage._ours_and_others("card", used) for used in (5, 5, 6)]
    finally:
        started_nvml.cache_clear()
    assert (shares, starts, len(queries)) == ([(5, 0)] * 3, [True], 2)


@pytest.mark.parametrize(("others", "expected"), [(0, [50, 0]), (30, [20, 30]), (70, [10, 40])])
def test_others_that_grow_meanwhile_do_not_hide_this_process(monkeypatch, others, expected):
    monkeypatch.setattr(shortage, "_ours_and_others", lambda *_: (30, others))
    heap = SimpleNamespace(driver="cuda", bus_id="card", total_bytes=100, held_bytes=20)
    assert list(shortage._shares_outside(heap, 30, in_this_process=True).values()) == expected
