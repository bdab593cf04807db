"""The GPU runner's own logic, against fakes of the libraries."""

import pytest

from differential.fake_libraries import fake_libraries
from differential.generator import write_program
from differential.on_gpu import GpuRunner
from differential.programs import HOST, Step

# For each call that the fakes log, which of its arguments is the stream.
STREAM_ARGUMENT = {
    **dict.fromkeys(["expect", "slow_kernel", "wait_event"], 0),
    **dict.fromkeys(["free", "record_stream", "fill", "copy", "record_event", "replay"], 1),
    "allocate": 2,
}


@pytest.fixture
def fakes():
    torch, cupy, device = fake_libraries()
    return GpuRunner(torch, cupy), device


def steps_of(*calls):
    return [Step(0, call[0], call[1:]) for call in calls]


def test_each_call_goes_to_its_stream_and_the_results_are_the_models(fakes):
    runner, device = fakes
    for seed in range(40):
        steps = write_program(seed)
        runner._start_afresh(steps)  # So that the run itself need not enlarge the results.
        device.log.clear()
        assert runner.run(seed, steps) is None
        assert len(device.arrays) == 1  # The results.

        logged = [entry for entry in device.log[1:] if entry[0] != "register_generator_state"]
        handles = {"default": 0}
        for step in (step for step in steps if step.call in STREAM_ARGUMENT):
            stream, (call, handle) = step.arguments[STREAM_ARGUMENT[step.call]], logged.pop(0)
            assert call == ("copy" if step.call == "expect" else step.call)
            assert handles.setdefault("default" if stream == HOST else stream, handle) == handle
        assert len(set(handles.values())) == len(handles)


def test_one_wrong_word_fails_the_program(fakes):
    runner, _ = fakes

    def spoil():
        runner._arrays["array"].torch.words[-1] += 1

    runner.spoil = spoil
    steps = steps_of(
        ("allocate", "array", "cupy", "cupy1", 400),
        ("fill", "torch", "cupy1", "array", 7),
        ("expect", "cupy1", "array", 7),
        ("spoil",),
        ("expect", "torch1", "array", 7),
    )
    assert runner.run(0, steps) == ("wrong data", "expect(torch1, array, 7): 1 of 100 words")


def test_error_of_a_library_names_its_step(fakes):
    runner, _ = fakes
    steps = steps_of(("begin_capture", "graph", "cupy", "cupy1"), ("empty_cache", "torch"))
    failure = runner.run(0, steps)
    assert failure.kind == "lost capture"
    assert "empty_cache(torch): RuntimeError" in failure.detail
