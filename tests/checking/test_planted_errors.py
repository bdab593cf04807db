"""Each planted error is found at its lines, and its corrected twin is clean."""

import pytest

from support.checking import check, lines_of, marked_lines
from support.processes import TESTS

PLANTED = TESTS / "support" / "planted.py"

# The program, its option, and what must be in its one finding.
ERRORS = [
    ("no_bound_test", "", {"kind": "out-of-bounds", "nbytes": 2004, "offset": 2004}),
    ("no_bound_test", "--precise", {"kind": "out-of-bounds", "kernel": "write_bytes"}),
    ("one_byte_past", "", {"kind": "out-of-bounds", "offset": 1001}),
    ("one_byte_before", "", {"kind": "out-of-bounds", "offset": -1}),
    ("one_byte_before", "--guard", {"kind": "out-of-bounds", "offset": -1}),
    ("overrun_of_a_block_live_at_exit", "", {"kind": "out-of-bounds", "offset": 4096}),
    ("overrun_into_neighbours", "", {"kind": "out-of-bounds", "offset": 256}),
    ("overrun_into_neighbours", "--precise", {"kind": "out-of-bounds", "kernel": "write_bytes"}),
    ("read_past_the_end", "--guard", {"kind": "out-of-bounds", "nbytes": 4096}),
    ("read_before_the_start", "--guard-before", {"kind": "out-of-bounds", "nbytes": 4096}),
    ("fill_past_the_end", "", {"kind": "out-of-bounds"}),
    ("write_after_free", "", {"kind": "use-after-free", "offset": 64, "kernel": "write_bytes"}),
    ("write_after_free_on_a_busy_stream", "", {"kind": "use-after-free", "offset": 64}),
    ("download_after_free", "", {"kind": "use-after-free"}),
    ("double_free", "", {"kind": "double-free"}),
    ("free_of_an_inner_pointer", "", {"kind": "invalid-free", "offset": 8}),
    ("free_under_a_fill", "", {"kind": "stream-race"}),
    ("free_under_a_kernel_that_has_long_run", "", {"kind": "stream-race", "kernel": "read_bytes"}),
    ("free_under_a_stalled_kernel", "", {"kind": "stream-race", "kernel": "write_bytes"}),
    ("download_of_nothing", "", {"kind": "uninitialized", "offset": 0}),
    ("download_of_half", "", {"kind": "uninitialized", "severity": "warning", "offset": 2048}),
    ("download_after_too_few_threads", "", {"kind": "uninitialized", "severity": "warning"}),
    ("download_after_a_kernel_that_only_reads", "", {"kind": "uninitialized", "offset": 0}),
]
ADVICE = [
    ("matrix_uploaded_every_turn", {"kind": "needless-copy", "nbytes": 29 * 64 * 64 * 8}),
    ("constant_built_on_the_host", {"kind": "needless-copy", "nbytes": 4096}),
    ("down_and_straight_up", {"kind": "needless-copy", "nbytes": 4096}),
    ("never_used", {"kind": "unused", "nbytes": 1 << 20}),
]
CASES = ERRORS + [(name, "", wanted | {"severity": "advice"}) for name, wanted in ADVICE]


@pytest.mark.parametrize(("program", "option", "wanted"), CASES, ids=[a + b for a, b, _ in CASES])
def test_error_is_found_and_its_twin_is_clean(checked_driver, program, option, wanted):
    wrong, right = (
        check(*option.split(), PLANTED, program, twin, **checked_driver)
        for twin in ("wrong", "right")
    )
    assert (right.returncode, right.findings, right.result["complete"]) == (0, [], True)

    wanted = {"severity": "error"} | wanted
    (finding,) = wrong.findings
    assert {key: finding.get(key) for key in wanted} == wanted
    assert wrong.returncode == (wanted["severity"] == "error")
    marked = marked_lines(PLANTED, program)
    assert {role: lines_of(finding).get(role) for role in marked} == marked
    if finding["kind"] == "needless-copy":
        assert finding["seconds"] > 0
