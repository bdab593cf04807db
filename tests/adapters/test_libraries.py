"""CuPy, Numba, cuda.core and JAX under `gpuheap run`, alone and together."""

import pytest

from support import GiB, MiB
from support.devices import in_thread
from support.programs import on_heap, run, run_plain

pytestmark = pytest.mark.gpu

LIBRARY_OF = {"with_cupy": "cupy", "with_numba": "numba", "with_cuda_core": "cuda.core"}


@pytest.mark.parametrize(
    ("program", "variables"),
    [
        ("with_cupy.computes", {}),
        ("with_cupy.computes", {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}),
        ("with_cupy.pool_counts", {}),
        ("with_cupy.pool_limits", {"CUPY_GPU_MEMORY_LIMIT": str(256 * MiB)}),
        ("with_cupy.pool_objects", {}),
        ("with_cupy.limit_that_is_lowered_below_the_cache", {}),
        ("with_cupy.frees_the_blocks_of_one_stream", {}),
        ("with_cupy.memory_hooks", {}),
        ("with_cupy.streams_keep_their_arrays", {}),
        ("with_cupy.short_lived_streams_in_threads", {}),
        ("with_cupy.pinned_memory", {}),
        ("with_numba.slices_outlive_their_array", {}),
        ("with_numba.fills_by_the_size_of_an_allocation", {}),
        ("with_numba.streams_keep_their_arrays", {}),
        ("with_numba.extents_of_neighbours", {}),
        ("with_numba.scratch_of_a_graph", {}),
        ("with_numba.runs_out", {}),
        ("with_numba.resets_and_closes", {}),
        ("with_numba.sends_arrays", {}),
        ("with_numba.sends_arrays", {"GPUHEAP_STITCH": "0"}),
        ("with_cuda_core.buffers", {}),
        ("with_cuda_core.runs_out", {}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else value,
)
def test_result_is_the_same_as_without_gpuheap(program, variables):
    plain = in_thread(lambda: run_plain(program, **variables))
    finished = run(program, **variables)
    assert finished.result == plain.result().result
    assert LIBRARY_OF[program.split(".")[0]] in finished.summary["libraries"]
    assert (finished.summary["notes"], "Exception ignored" in finished.stderr) == ([], False)


def test_cuda_core_does_not_grow_while_buffers_are_freed_on_another_stream():
    plain = in_thread(lambda: run_plain("with_cuda_core.frees_on_another_stream"))
    assert on_heap("with_cuda_core.frees_on_another_stream")
    assert plain.result().result


def test_what_cuda_core_freed_beside_a_graph_goes_to_a_library_that_runs_short():
    program = "with_cuda_core.gives_way_after_a_node_was_set"
    assert on_heap(program, options=["--limit", "1GiB"]) == [0, 600]


def test_graph_keeps_what_cupy_freed_while_it_captured():
    assert on_heap("with_cupy.graph_with_temporaries") == [20, 20, True]


def test_freeing_cupys_blocks_leaves_another_streams_capture_intact():
    assert on_heap("with_cupy.frees_blocks_beside_a_capture") == 2 * MiB


def test_fft_plans_are_dropped_before_an_allocation_fails():
    were_large, left, note = on_heap("with_cupy.fft_plans_give_way", options=["--limit", "1GiB"])
    assert (were_large, left) == (True, 0)
    assert "under the 1.0 GiB limit" in note


def test_numba_counts_idle_memory_as_free_up_to_the_limit():
    free, live = on_heap("with_numba.free_memory", options=["--limit", "1GiB"])
    assert free == GiB - live


@pytest.mark.parametrize(
    ("library", "expected"), [("CuPy", [2 * MiB, MiB, True]), ("Numba", [MiB, MiB])]
)
def test_late_installation_works_and_says_what_it_missed(library, expected):
    *figures, warning = run_plain(f"with_{library.lower()}.installs_late").result
    assert figures == expected
    assert f"after {library} had allocated" in warning


def test_summary_says_when_the_program_replaced_the_allocator():
    assert "gave CuPy another allocator" in run("with_cupy.replaces_the_allocator").stderr


def test_libraries_refuse_the_host_driver_and_run_on():
    finished = run("with_numba.slices_outlive_their_array", GPUHEAP_DRIVER="host")
    assert finished.summary["allocations"] == 0
    assert "Numba keeps its own allocator. GPU arrays cannot live on the host" in finished.stderr


def test_arrays_pass_between_every_pair_with_no_copy():
    outcomes = on_heap("together.every_pair")
    assert (len(outcomes), [pair for pair, good in outcomes.items() if not good]) == (30, [])


@pytest.mark.whole_gpu
def test_numba_gives_memory_back_to_the_driver_when_it_would_without_gpuheap():
    program = "with_numba.returns_its_memory"
    assert on_heap(program) == run_plain(program).result == [True, True]


@pytest.mark.whole_gpu
def test_libraries_take_turns_with_most_of_the_card():
    last_bytes, shares, held = on_heap("together.take_turns")
    assert last_bytes == [0, 1, 2, 3, 4]
    assert shares == dict.fromkeys(["torch", "cupy", "numba", "cuda.core"], 1)
    assert held < 1.02


@pytest.mark.whole_gpu
def test_jax_takes_little_at_first_and_gives_its_pool_back():
    taken_at_start, fits = on_heap("together.jax_gives_way")
    assert taken_at_start < 0.05
    assert fits


def test_child_that_is_not_on_the_heap_opens_numbas_handles():
    plain = in_thread(lambda: run_plain("with_numba.sends_arrays"))
    assert run_plain("with_numba.sends_arrays_after_install").result == plain.result().result
