"""Behind the shim, a call works whatever the program's other threads and streams are doing."""

import pytest

from support import MiB
from support.shim_runs import TWO_PEERS, assert_same_on_heap, run_on_heap, run_plain, values


def test_capture_begins_while_another_thread_waits_in_a_free(simulator, driver_cases):
    ours = assert_same_on_heap(simulator, driver_cases, "capture_beside_a_free_that_waits")
    assert values(ours.output) == [0, 1, 0]


def test_request_that_cannot_fit_waits_for_no_stream(simulator, driver_cases):
    command = driver_cases, "hopeless_request_beside_a_stream_that_waits"
    assert values(assert_same_on_heap(simulator | TWO_PEERS, *command).output) == [2, 2, 1]


def test_request_beyond_the_limit_waits_for_no_stream(simulator, driver_cases):
    command = driver_cases, "hopeless_request_beside_a_stream_that_waits", "1"
    ours = run_on_heap(simulator | TWO_PEERS, *command, options=["--limit=64MiB"])
    assert values(ours.output) == [2, 2, 1]


def test_device_starts_while_the_reset_of_another_waits(simulator, driver_cases):
    ours = assert_same_on_heap(
        simulator | TWO_PEERS, driver_cases, "device_starts_while_another_ends"
    )
    assert values(ours.output) == [0, 1]


@pytest.mark.parametrize(
    "case", ["signal_that_is_waited_for", "thread_that_is_cancelled", "main_thread_that_ends_alone"]
)
def test_threads_and_signals_behave_the_same(simulator, driver_cases, case):
    assert_same_on_heap(simulator, driver_cases, case, options=["--pause-idle", "60"])


def test_thread_can_be_cancelled_while_the_job_spills(simulator, driver_cases):
    options = ["--limit", "64MiB", "--spill", "256MiB"]
    assert_same_on_heap(simulator, driver_cases, "launches_of_a_cancelled_thread", options=options)


def test_limit_on_the_size_of_files_kills_nothing(simulator, driver_cases):
    # The simulated driver's pages are a file too.
    ours = run_on_heap(
        simulator, driver_cases, "limit_on_the_size_of_files", options=["--no-stitch"]
    )
    assert values(ours.output) == [1, 2]


def test_captures_leave_nothing_behind(simulator, driver_cases):
    [ours] = values(run_on_heap(simulator, driver_cases, "captures_in_a_loop").output)
    [theirs] = values(run_plain(simulator, driver_cases, "captures_in_a_loop"))
    assert ours < theirs + 16


@pytest.mark.gpu
def test_free_waits_in_a_program_that_sleeps_while_it_waits(driver_cases):
    ours = assert_same_on_heap({}, driver_cases, "free_in_a_program_that_sleeps_while_it_waits")
    assert values(ours.output) == [1]


def test_free_waits_for_every_stream_during_a_capture(checked_cuda, driver_cases):
    ours = assert_same_on_heap(checked_cuda, driver_cases, "free_waits_during_a_capture")
    assert values(ours.output) == [1, 1]


@pytest.mark.whole_gpu
def test_free_waits_during_a_capture_though_the_device_is_full(checked_cuda, driver_cases):
    ours = assert_same_on_heap(checked_cuda, driver_cases, "free_on_a_full_device_beside_a_capture")
    assert values(ours.output) == [1]


def test_memory_that_is_freed_during_a_capture_can_be_had_again(checked_cuda, driver_cases):
    command = driver_cases, "frees_beside_a_capture"
    ours = assert_same_on_heap(checked_cuda, *command, options=["--limit=64MiB"])
    assert values(ours.output) == [0, 1, 0]


def test_frees_on_many_streams_do_not_pile_up_during_a_capture(simulator, driver_cases):
    ours = run_on_heap(simulator, driver_cases, "short_streams_beside_a_capture")
    assert ours.peak_held_bytes <= 16 * MiB


def test_cudamalloc_spills_during_a_capture(checked_cuda, driver_cases):
    options = "--limit=64MiB", "--spill=64MiB"
    ours = run_on_heap(checked_cuda, driver_cases, "spill_beside_a_capture", options=options)
    assert values(ours.output) == [0, 0, 1]


def test_spill_makes_room_on_the_device_that_a_call_names(simulator, driver_cases):
    command, options = (driver_cases, "pages_for_another_device"), ["--limit=64MiB", "--spill=1GiB"]
    assert values(run_on_heap(simulator | TWO_PEERS, *command, options=options).output) == [0]


def test_reset_gives_its_memory_back_while_another_device_captures(simulator, driver_cases):
    command = driver_cases, "reset_beside_a_capture_on_another_device"
    assert values(assert_same_on_heap(simulator | TWO_PEERS, *command).output) == [1]


def test_handle_that_is_closed_during_a_capture_is_unmapped(checked_cuda, driver_cases):
    ours = run_on_heap(checked_cuda | {"CLOSES_IN_A_CAPTURE": "1"}, driver_cases, "send")
    assert values(ours.output) == [1, 1, 1, 0, 0, 0, 1, 1] * 2
