import shutil
import subprocess
import sys

import pytest

from support.processes import TESTS


@pytest.mark.timeout(900)  # Without ccache, it compiles the heap.
def test_short_soak_keeps_every_block_intact_and_levels_off(device):
    if device.name == "cuda" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    command = [sys.executable, TESTS / "soak" / "run.py", device.name, "160000"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "\n160000 operations" in result.stdout
