"""A recorded job, whichever of its driver calls goes wrong. tests/cpp goes deeper into the heap."""

import pytest

import gpuheap
from support.failing_job import run_job
from support.processes import python
from support.recordings import peak_of, rows_of

either_mode = pytest.mark.parametrize("stitch", [True, False], ids=["stitching", "segments"])


class UnluckyRun:
    """Runs the job, and fails one call, counted from the start of one step until the next.

    A copy makes more or fewer calls with the stream's pace. Counted over the whole job, that would
    shift the calls of the later steps, and some would never fail.
    """

    def __init__(self, driver, heap, step, call):
        self._driver, self._heap, self._step, self._call = driver, heap, step, call
        self._armed = False
        self.steps = 0
        self.reached = False
        self.failed_steps = set()
        try:
            run_job(heap, self._try_twice)
            self._try_twice(heap.close)
        finally:
            self._disarm()

    def _disarm(self):
        if self._armed:
            self._armed, self.reached = False, self._driver.fail_call(0) == 0

    def _try_twice(self, step):
        self._disarm()
        if self.steps == self._step:
            self._driver.fail_call(self._call)
            self._armed = True
        self.steps += 1
        try:
            return step()
        except gpuheap.Error as error:
            message = str(error)
        assert message == "The host driver failed a call on request."
        self.failed_steps.add(step.__name__)
        self._heap.validate()
        return step()


@either_mode
def test_recording_stays_exact_whichever_driver_call_fails(host, tmp_path, stitch):
    failed_steps, allocations = set(), []

    def run_failing(step, call):
        heap = host.heap(limit="32MiB", stitch=stitch)
        run = UnluckyRun(host.driver, heap, step, call)
        failed_steps.update(run.failed_steps)
        allocations.append(heap.stats().allocations)
        return run

    with gpuheap.record(trace := tmp_path / "job.gpuheap"):
        for step in range(run_failing(None, None).steps):
            call = 1
            # One short run does not show that the step has no more calls.
            while any(run_failing(step, call).reached for _ in range(3)):
                call += 1

    assert failed_steps >= {"grow", "stitch", "upload", "fill", "download", "pin", "trim", "close"}
    blocks = rows_of(trace, "alloc", "free")
    heaps = {row["heap"] for row in blocks if row["op"] == "alloc"}
    for op in "alloc", "free":
        ours = [row["heap"] for row in blocks if row["op"] == op]
        assert [ours.count(each) for each in sorted(heaps)] == allocations
    held = {row["heap"]: row["nbytes"] for row in rows_of(trace, "held")}
    assert {held[each] for each in heaps} == {0}
    assert peak_of(trace) > 0


LOSE_THE_CONTEXT_AT_EVERY_CALL = """
    import os, signal, sys
    import gpuheap.arenas
    from gpuheap import _core
    from support.failing_job import run_job

    STEP_HAS_NO_SUCH_CALL, NO_SUCH_STEP = 3, 4

    def carry_on(step):
        global steps
        if steps == unlucky_step:
            driver.lose_context_at_call(call)
        elif steps == unlucky_step + 1 and driver.lose_context_at_call(0) > 0:
            sys.exit(STEP_HAS_NO_SUCH_CALL)
        steps += 1
        try:
            return step()
        except gpuheap.Error as error:
            assert str(error) == "The host driver lost its context on request.", error
            print(step.__name__)

    steps, unlucky_step, call = 0, 0, 1
    while os.fork() != 0:
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status == 0:
            call += 1
        elif status == STEP_HAS_NO_SUCH_CALL:
            unlucky_step, call = unlucky_step + 1, 1
        elif status == NO_SUCH_STEP:
            sys.exit(0)
        else:
            sys.exit(f"Status {status} after call {call} of step {unlucky_step} lost the context.")

    signal.alarm(30)
    driver = _core.open_driver("host", 0)
    left_for_the_exit = run_job(gpuheap.Heap(driver="host", stitch=sys.argv[1] == "True"), carry_on)
    if call % 2:
        del left_for_the_exit
    if steps <= unlucky_step:
        sys.exit(NO_SUCH_STEP)
    sys.exit(STEP_HAS_NO_SUCH_CALL if driver.lose_context_at_call(0) > 0 else 0)
"""


@either_mode
def test_program_exits_cleanly_whichever_driver_call_loses_the_context(stitch):
    result = python(LOSE_THE_CONTEXT_AT_EVERY_CALL, str(stitch), timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert set(result.stdout.split()) >= {"grow", "stitch", "upload", "download", "trim"}
