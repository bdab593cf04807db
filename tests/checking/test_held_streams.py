"""The checker's own work must not fill the queue of a stream that waits for the program."""

import pytest

from support.checking import check_source

START = """if True:
    from support.planted_pinned import *
    latch, nothing = Latch(), HostFunction(lambda _: None)
    graph = graph_of(kernels.idle(stream), call(nothing))
"""
WORK = {
    "functions": "stream.call(int)",
    "flags": "raise_flag()()",
    "kernels": "kernels.read(sevens.ptr, 0, 8, stream)()",
    "kernels of another stream": "kernels.read(sevens.ptr, 0, 8, side)()",
    "downloads": "download()()",
    "replays": "replay(graph)()",
}


# How long a real queue is, CUDA does not say. The simulator's has 1,024 places.
@pytest.mark.parametrize("option", ["", "--precise"])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_work_that_fits_behind_a_latch_fits_under_the_checker(simulator, work, option):
    program = f"""
    stream.call(latch)
    side.wait(stream)
    for _ in range(800):
        {work}
    latch.release()
    wait_for_all()
    assert not latch.timed_out
    """
    checked = check_source(START + program, *option.split(), **simulator)
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr
    assert "too much was queued to check all of it" in checked.stderr.splitlines()[-1]


def test_stream_that_moves_past_its_functions_is_checked_throughout(checked_cuda):
    program = """
    for _ in range(20):
        call(nothing)()
        for _ in range(200):
            kernels.read(sevens.ptr, 0, 8, stream)()
    wait_for_all()
    """
    checked = check_source(START + program, **checked_cuda)
    assert (checked.findings, checked.result["complete"]) == ([], True), checked.stderr


def test_fault_behind_a_long_hold_has_its_launch_among_the_suspects(simulator):
    program = """
    stream.call(latch)
    for _ in range(200):
        kernels.read(sevens.ptr, 0, 8, stream)()
    kernels.write(values.ptr, 1 << 40, 8, stream)()
    latch.release()
    wait_for_all()
    """
    (finding,) = check_source(START + program, **simulator).findings
    assert "write_bytes" in [each["kernel"] for each in finding["suspects"]]
