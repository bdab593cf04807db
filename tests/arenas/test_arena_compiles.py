"""NVRTC needs no GPU, so the device half of the headers is compiled everywhere."""

import pytest

import gpuheap
from gpuheap._base import nvrtc
from gpuheap.arenas import service_kernel
from support.kernels import SOURCE
from support.processes import output_of


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_headers_compile_with_nvrtc(architecture):
    for source, kernel in (
        (service_kernel.SOURCE, b"serve_arena"),
        (b"#include <gpuheap/detail/sweep.cuh>", b"gpuheap_sweep"),
        (SOURCE.read_bytes(), b"diverge"),
    ):
        image = nvrtc.compile_kernel(source, architecture)
        assert image.startswith(b"\x7fELF")
        assert kernel in image


def test_failure_to_compile_shows_the_compilers_words():
    with pytest.raises(gpuheap.Error, match=r"(?s)for sm_1:.*gpu-architecture"):
        nvrtc.compile_kernel(service_kernel.SOURCE, "sm_1")


def test_missing_bindings_are_named_with_the_remedy():
    program = """
        import sys, gpuheap
        sys.modules["cuda.bindings"] = None
        try:
            import gpuheap.arenas.service_kernel
        except gpuheap.Error as error:
            print(error)
    """
    assert "need the package cuda-bindings. Install it with" in output_of(program)
