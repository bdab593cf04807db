"""What spilling chooses to put on the host, for traces of real jobs. Nothing here is timed."""

import functools
import operator

import pytest

from support.spill_traces import COST_OF_MOVING, SPIKE, Counts, peaks_of, run, steps_of

JOBS = "llama_fused", "llama_foreach", "resnet", "solver"
PERCENTS = 5, 20, 50
SETTLING_STEPS = 5
SOLVER_ITERATIONS = 10

# The least that a byte which does not fit can cost in a step, in passes over the link.
OUT_AND_BACK = 2 * COST_OF_MOVING
LEAST_COST = {
    "llama_fused": 1,  # One kernel streams through the optimizer's state.
    "llama_foreach": 2,  # Two kernels stream through the first moment, and three the second.
    "resnet": OUT_AND_BACK,  # It has little but activations, which convolutions read.
    "solver": SOLVER_ITERATIONS,
}


def bytes_over(job, percent):
    return peaks_of(job)[SPIKE - 1] * percent // (100 + percent)


@functools.cache
def steady_step(job, percent) -> Counts:
    """The median step, since a few steps also pay for a better choice of what is spilled."""
    usual = steps_of(job)[:SPIKE] + steps_of(job)[SPIKE + 1 :]
    counts = run(usual, peaks_of(job)[SPIKE - 1] - bytes_over(job, percent))[SETTLING_STEPS:]
    return sorted(counts, key=operator.attrgetter("cost"))[len(counts) // 2]


@pytest.mark.parametrize("percent", [5, 20])
@pytest.mark.parametrize("job", ["llama_fused", "llama_foreach"])
def test_optimizers_state_lives_on_the_host_and_nothing_moves(job, percent):
    step = steady_step(job, percent)
    assert step.spilled_state >= 0.9 * step.spilled >= 0.9 * bytes_over(job, percent)
    assert step.moved == 0


@pytest.mark.parametrize("job", ["llama_fused", "llama_foreach"])
def test_block_that_is_used_once_in_many_steps_is_not_taken_for_the_step(job):
    limit = peaks_of(job)[SPIKE - 1] - bytes_over(job, 20)
    # The heap begins to watch after the first use of the block.
    counts = run(steps_of(job)[:SPIKE], limit, uses_of_a_rare_block=3)
    assert min(step.moved for step in counts[SETTLING_STEPS:]) == 0


@pytest.mark.parametrize("percent", PERCENTS)
def test_solvers_matrix_is_read_in_place_and_nothing_moves(percent):
    step = steady_step("solver", percent)
    assert step.spilled >= bytes_over("solver", percent)
    assert step.moved == 0


@pytest.mark.parametrize("percent", PERCENTS)
@pytest.mark.parametrize("job", ["llama_fused", "llama_foreach", "resnet"])
def test_operands_of_matrix_products_are_hardly_ever_used_in_place(job, percent):
    step = steady_step(job, percent)
    assert step.multiplied_in_place < step.multiplied / 1000


@pytest.mark.parametrize("percent", PERCENTS)
@pytest.mark.parametrize("job", JOBS)
def test_step_costs_little_more_than_the_bytes_that_do_not_fit(job, percent):
    # At 50%, the optimizer's state is too small, and what streams more often has to join it.
    slack = 1.6 if (job, percent) == ("llama_fused", 50) else 1.4
    cost = steady_step(job, percent).cost / bytes_over(job, percent)
    assert 1 <= cost <= slack * LEAST_COST[job]


@pytest.mark.parametrize("job", JOBS)
def test_all_is_back_within_three_steps_of_a_spike(job):
    counts = run(steps_of(job), int(peaks_of(job)[SPIKE] / 1.3))
    assert not any(step.cost for step in counts[:SPIKE])
    assert counts[SPIKE].cost > 0
    assert counts[SPIKE + 3].spilled == counts[SPIKE + 4].cost == 0
