import subprocess
import sys

import pytest

from support.processes import TESTS, environment

pytestmark = pytest.mark.gpu


# `memcheck` sees an access to a page that was trimmed, and `synccheck` a wrong mask of lanes.
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
@pytest.mark.parametrize(
    "tests",
    ["test_arena_kernels.py", "test_arena.py", "test_arena_streams.py"],
)
def test_arena_is_clean_under_compute_sanitizer(tool, tests):
    # The heap probes the driver with calls that are meant to fail. And with backtraces of the host,
    # dropped Python objects stay alive under the sanitizer, which fails the tests of lifetimes.
    options = "--report-api-errors=no", "--show-backtrace=device"
    sanitizer = ["compute-sanitizer", f"--tool={tool}", *options]
    inner = ["-m", "pytest", "-q", "-m", "gpu", "--require-gpu", TESTS / "arenas" / tests]
    result = subprocess.run(
        [*sanitizer, "--error-exitcode=9", sys.executable, *inner, "-p", "no:cacheprovider"],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert "ERROR SUMMARY: 0 errors" in result.stdout
