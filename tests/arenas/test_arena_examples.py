import pytest

from support.processes import TESTS, output_of

EXAMPLES = TESTS.parent / "examples" / "kernels"

RUN = """
    import runpy, sys, numpy
    numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and NumPy 2.5 dropped it.
    runpy.run_path(sys.argv[1], run_name="__main__")
"""


def run(name, driver):
    return output_of(RUN, EXAMPLES / name, GPUHEAP_DRIVER=driver, timeout=200)


def test_block_keeps_77_between_kernels_of_cuda_cpp(device):
    lines = "A later kernel reads 77", "The host reads 77", "Live blocks: 0"
    assert run("keep.py", device.name) == "\n".join(lines)


@pytest.mark.gpu
def test_cupy_builds_adjacency_lists():
    assert run("graph.py", "cuda") == "4096 lists hold 1048576 edges, as NumPy has them."


@pytest.mark.gpu
def test_numba_records_collatz_sequences():
    assert run("collatz.py", "cuda") == "77031 takes 350 steps, and climbs to 21933016."
