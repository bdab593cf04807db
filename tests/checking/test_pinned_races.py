"""Pinned memory that a library's copies, graphs, functions and flags use in turns with the host."""

import re

import pytest

from support.checking import check, check_source, lines_of, marked_lines
from support.processes import TESTS

PLANTED = TESTS / "support" / "planted_pinned.py"
WITH_TWINS = re.findall(r"^def (\w+)\(wrong\)", PLANTED.read_text(), re.MULTILINE)
IN_DOUBT = [
    "kernel_fills_through_a_large_argument",
    "kernel_refills_through_a_large_argument",
    "replay_refills_through_a_large_argument",
    "kernel_fills_what_lies_before_its_pointer",
    "host_refills_beside_a_kernel_that_reads_further_on",
    "function_of_a_graph_fills",
    "earlier_of_two_functions_fills",
]


def kinds_and_severities(checked):
    assert checked.result["complete"], checked.stderr
    return [(each["kind"], each["severity"]) for each in checked.findings]


@pytest.mark.parametrize("program", WITH_TWINS)
def test_correct_program_has_no_finding(checked_cuda, program):
    checked = check(PLANTED, program, "right", **checked_cuda)
    assert (checked.returncode, kinds_and_severities(checked)) == (0, []), checked.stderr


@pytest.mark.parametrize("program", WITH_TWINS)
def test_race_is_an_error_at_its_lines(checked_cuda, program):
    checked = check(PLANTED, program, "wrong", **checked_cuda)
    assert kinds_and_severities(checked) == [("host-race", "error")], checked.stderr
    marked, named = marked_lines(PLANTED, program), lines_of(checked.findings[0])
    assert {role: named.get(role) for role in marked} == marked


@pytest.mark.parametrize("program", IN_DOUBT)
def test_change_that_queued_work_may_have_made_is_a_suspicion(checked_cuda, program):
    checked = check(PLANTED, program, **checked_cuda)
    assert kinds_and_severities(checked) == [("host-race", "advice")], checked.stderr
    assert (checked.returncode, checked.result["suspicions"]) == (0, 1)


def test_buffer_is_not_read_while_cuda_unpins_it(checked_cuda):
    checked = check(PLANTED, "buffer_is_unpinned_while_another_thread_waits", **checked_cuda)
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr


def test_graph_whose_capture_an_edit_has_cut_short_is_not_taken_for_whole(simulator):
    checked = check(PLANTED, "graph_is_edited_during_a_capture", **simulator)
    assert (checked.findings, checked.result["complete"]) == ([], False), checked.stderr


def test_verdict_says_when_copies_are_too_many_to_follow(checked_cuda):
    checked = check(PLANTED, "uploads_are_too_many_to_follow", **checked_cuda)
    assert (checked.returncode, checked.result["complete"]) == (0, False), checked.stderr
    assert "too much was queued" in checked.stderr.splitlines()[-1]


def test_loop_that_repeats_one_copy_is_followed_throughout(checked_cuda):
    program = """
        from support.planted_pinned import upload, wait_for_all
        for _ in range(1100):
            upload(0, 8)()
        wait_for_all()
    """
    assert kinds_and_severities(check_source(program, **checked_cuda)) == []


@pytest.mark.parametrize("call", ["cuMemcpyHtoAAsync_v2", "cuMemcpyAtoHAsync_v2"])
def test_verdict_says_that_a_copy_of_an_array_is_not_seen_into(simulator, call):
    """The simulator has no arrays, so the call fails."""
    program = f"""
        import contextlib
        from support.planted_pinned import cuda, stream
        with contextlib.suppress(RuntimeError):
            cuda("{call}", 0, 0, 0, 0, stream.handle)()
    """
    checked = check_source(program, **simulator)
    assert "some work did not show its blocks" in checked.stderr.splitlines()[-1]
