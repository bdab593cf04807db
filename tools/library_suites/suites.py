"""Which of each library's tests are run, and the known causes of a different outcome."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class RealError(NamedTuple):
    """One that the checker finds in a library or its tests, and that their source bears out."""

    kind: str
    nbytes: tuple[int, ...]
    files: tuple[str, ...]
    cause: str

    def explains(self, finding: dict) -> bool:
        file = Path((finding["allocated_at"] or {}).get("file", "")).stem
        return (
            finding["kind"] == self.kind and finding["nbytes"] in self.nbytes and file in self.files
        )


class Suite(NamedTuple):
    library: str
    arguments: Callable[[Path], list[str]]
    """Prepares pytest's working folder, and returns its arguments."""
    causes: dict[str, str]
    options: tuple[str, ...] = ()
    errors: tuple[RealError, ...] = ()


# All of the driver's tests, and those of the compiler that are about arrays, streams or processes.
NUMBA_MODULES = """
    cudadrv/test_* doc_examples/test_* cudapy/test_array cudapy/test_array_args
    cudapy/test_array_methods cudapy/test_blackscholes cudapy/test_cuda_array_interface
    cudapy/test_datetime cudapy/test_device_array_capture cudapy/test_dispatcher
    cudapy/test_exception cudapy/test_forall cudapy/test_gufunc* cudapy/test_ipc cudapy/test_laplace
    cudapy/test_matmul cudapy/test_multi* cudapy/test_nondet cudapy/test_random
    cudapy/test_record_dtype cudapy/test_reduction cudapy/test_retrieve_autoconverted_arrays
    cudapy/test_serialize cudapy/test_slicing cudapy/test_sm cudapy/test_stream_api cudapy/test_sync
    cudapy/test_transpose cudapy/test_vectorize_* cudapy/test_warning
"""

# Numba's tests name a fixture that its wheel leaves out, which only sets options of a test run. And
# numba-cuda 0.30 compiles nothing without an alias that NumPy 2.5 dropped.
NUMBA_CONFTEST = """
import numpy, pytest

numpy.row_stack = numpy.vstack

@pytest.fixture
def initialize_from_pytest_config(): ...
"""

NUMPY_MODULES = """
    _core.tests.test_multiarray _core.tests.test_numeric _core.tests.test_indexing
    _core.tests.test_nditer _core.tests.test_ufunc _core.tests.test_array_coercion
    _core.tests.test_shape_base _core.tests.test_item_selection _core.tests.test_regression
    _core.tests.test_stringdtype _core.tests.test_dlpack _core.tests.test_multithreading
    lib.tests.test_io lib.tests.test_function_base ma.tests.test_core
"""


def _numba(folder: Path) -> list[str]:
    # The files lie under numba_cuda but are imported as numba.cuda, which pytest cannot work out.
    tests = Path(importlib.util.find_spec("numba_cuda").origin).parent / "numba/cuda/tests"
    for pattern in NUMBA_MODULES.split():
        for file in tests.glob(f"{pattern}.py"):
            module = f"numba.cuda.tests.{file.parent.name}.{file.stem}"
            shim = folder / f"test_{file.parent.name}_{file.stem.removeprefix('test_')}.py"
            shim.write_text(f"from {module} import *\n")
    (folder / "conftest.py").write_text(NUMBA_CONFTEST)
    # Managed memory never reaches the heap, and these tests oversubscribe the card with it.
    return ["--dist=loadscope", "-k", "not managed", "--continue-on-collection-errors", "."]


def _torch(_folder: Path) -> list[str]:
    return ["--pyargs", "tools.library_suites.torch_operators"]


def _numpy(_folder: Path) -> list[str]:
    modules = [f"numpy.{name}" for name in NUMPY_MODULES.split()]
    return [
        "--rootdir=/",
        "-m",
        "not slow",
        "--pyargs",
        *modules,
    ]  # Or names would lack the module.


_NUMBAS_OWN_MANAGER = "Numba skips it under any external manager: it inspects Numba's own."

_NUMBAS_ERRORS = (
    RealError(
        "out-of-bounds",
        (40,),
        ("test_dispatcher",),
        "test_dispatcher_cpointer_arguments writes 16 elements to an array of 10.",
    ),
    RealError(
        "uninitialized",
        (4, 8),
        (
            "test_cuda_ndarray",
            "test_cuda_array_interface",
            "test_vectorize_scalar_arg",
            "test_vectorize_decor",
        ),
        "Before it uploads a broadcast array, Numba downloads the new block's one element.",
    ),
)

SUITES = {
    "numba": Suite(
        "numba",
        _numba,
        {
            "*deallocations.TestDeallocation::*": _NUMBAS_OWN_MANAGER,
            "*cuda_array_interface*::test_ownership": _NUMBAS_OWN_MANAGER,
        },
        errors=_NUMBAS_ERRORS,
    ),
    "torch": Suite(
        "torch", _torch, {"*pad.reflect]": "It varies from call to call without gpuheap too."}
    ),
    "numpy": Suite("numpy", _numpy, {}, options=("--driver", "host", "--numpy")),
}
