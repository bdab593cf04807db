"""The checker's own work must not fill the queue of a stream that waits for the program."""

import pytest

from support.checking import check_source

START = """if True:
    from support.planted_pinned import *
    latch, nothing = Latch(), HostFunction(lambda _: None)
    graph = graph_of(kernels.idle(stream), call(nothing))
    go = made_by("cuMemHostAlloc", 4, 0)
    ctypes.memset(go, 0, 4)
    kernels.write(values.ptr, 0, SIZE, stream)()

    def download_output(at, on):
        cuda("cuMemcpyDtoHAsync_v2", staging + at, values.ptr, 8, on.handle)()

    def use_temporary():
        block = heap.alloc(256, stream=stream)
        kernels.write(block.ptr, 0, 256, stream)()
        block.free()
"""
WORK = {
    "functions": "stream.call(int)",
    "flags": "raise_flag()()",
    "kernels": "kernels.read(sevens.ptr, 0, 8, stream)()",
    "kernels of another stream": "kernels.read(sevens.ptr, 0, 8, side)()",
    "kernels on temporaries": "use_temporary()",
    "downloads": "download_output(0, stream)",
    "replays": "replay(graph)()",
}


HOLDS = {
    "function": ("stream.call(latch)", "latch.release()"),
    "polling kernel": ("kernels.poll(go, stream)()", "ctypes.memset(go, 1, 4)"),
}


def check_behind(hold, work, option, driver):
    begin, end = HOLDS[hold]
    program = f"""
    {begin}
    side.wait(stream)
    for _ in range(800):
        {WORK[work]}
    {end}
    wait_for_all()
    assert not latch.timed_out
    """
    checked = check_source(START + program, *option.split(), **driver)
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr
    return checked


# The simulator's queue has 1,024 places, and a GPU's about as many.
@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("option", ["", "--precise"])
@pytest.mark.parametrize("work", WORK)
def test_work_that_fits_behind_a_hold_fits_under_the_checker(simulator, hold, work, option):
    verdict = check_behind(hold, work, option, simulator).stderr.splitlines()[-1]
    loses_no_test = work.startswith("kernels") and not option
    assert ("too much was queued to check all of it" in verdict) != loses_no_test


@pytest.mark.parametrize("option", ["", "--guard", "--precise"])
def test_launches_fit_behind_a_polling_kernel_on_each_driver(checked_cuda, option):
    checked = check_behind("polling kernel", "kernels", option, checked_cuda)
    assert checked.result["complete"] == (option != "--precise")


def test_replays_that_each_take_many_sweeps_fit_behind_a_hold(checked_cuda):
    program = """
    blocks = [heap.alloc(256, stream=stream) for _ in range(2000)]
    groups = [[block.ptr for block in blocks[at : at + 15]] for at in range(0, 2000, 15)]
    large = graph_of(*[kernels.mark_used(group, [], stream) for group in groups])
    kernels.poll(go, stream)()
    for _ in range(40):
        replay(large)()
    ctypes.memset(go, 1, 4)
    wait_for_all()
    """
    checked = check_source(START + program, "--precise", **checked_cuda)
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr


def test_waits_for_many_streams_behind_one_hold_do_not_outlast_it(simulator):
    program = """
    followers = [heap.stream() for _ in range(30)]
    kernels.poll(go, stream)()
    for index, follower in enumerate(followers):
        follower.wait(stream)
        for _ in range(100):
            download_output(index * 8, follower)
    ctypes.memset(go, 1, 4)
    wait_for_all()
    """
    checked = check_source(START + program, **simulator)
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr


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
    for at in [0] * 100 + [1 << 40]:
        kernels.read(sevens.ptr, 0, 8, stream)()
        kernels.write(values.ptr, at, 8, stream)()
    latch.release()
    wait_for_all()
    """
    (finding,) = check_source(START + program, **simulator).findings
    assert "write_bytes" in [each["kernel"] for each in finding["suspects"]]


def test_fault_far_down_a_queue_that_moves_names_its_launch(checked_cuda):
    program = """
    for at in [0] * 2000 + [1 << 40] + [0] * 20:
        kernels.write(values.ptr, at, 8, stream)()
        kernels.read(sevens.ptr, 0, 8, stream)()
    wait_for_all()
    """
    (finding,) = check_source(START + program, **checked_cuda).findings
    assert finding["kernel"] == "write_bytes"
