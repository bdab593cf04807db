import pytest

from support.processes import output_of

pytestmark = pytest.mark.gpu


def test_stores_that_the_kernel_never_reads_reach_the_block():
    program = """
        import warnings, numpy as np
        np.row_stack = np.vstack  # numba-cuda 0.30 needs it, and NumPy 2.5 dropped it.
        warnings.filterwarnings("ignore", "(?s).*Grid size")
        from numba import cuda
        from numba.cuda.extending import overload
        import gpuheap
        from gpuheap.arenas import numba as calls

        def seventy_seven(): ...

        @overload(seventy_seven, inline="always")  # Inlining makes Numba look for dead stores.
        def _():
            return lambda: 77

        @cuda.jit
        def create(arena, result):
            result[0] = calls.malloc(arena, 400)
            rows = calls.array_at(result[0], (10, 10), np.int32)
            rows[cuda.grid(1), 1] = 1
            rows[9][9 + cuda.grid(1)] = seventy_seven()

        arena, result = gpuheap.heap().arena("2MiB"), cuda.device_array(1, np.uint64)
        create[1, 1](arena.handle, result)
        print(arena.buffer(result[0]).download().view(np.int32)[[1, 99]])
    """
    assert output_of(program, GPUHEAP_DRIVER="cuda") == "[ 1 77]"
