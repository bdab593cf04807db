"""Which files are the user's own."""

import pytest

from gpuheap._base.frames import library_of

PACKAGES = "/env/lib/python3.12/site-packages"


@pytest.mark.parametrize(
    ("file", "library"),
    [
        ("/home/job.py", None),
        (f"{PACKAGES}/numba/cuda/api.py", "numba"),
        (f"{PACKAGES}/numba/cuda/tests/cudapy/test_array.py", None),
        (f"{PACKAGES}/numba/cuda/tests/support.py", "numba"),
        (f"{PACKAGES}/torch/testing/_internal/test_module.py", "torch"),
        ("/home/tests/env/lib/python3.12/site-packages/torch/test_module.py", "torch"),
    ],
)
def test_installed_packages_tests_are_the_users_own_and_its_other_files_are_not(file, library):
    assert library_of(file) == library
