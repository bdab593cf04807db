import subprocess
import sys

from support.processes import environment

MARKED = """
import pytest, gpuheap
kept = []

@pytest.fixture
def earlier():
    return gpuheap.heap().alloc("8MiB")

@pytest.mark.gpuheap_no_leaks
def test_leaks():
    kept.append(gpuheap.heap().alloc("1MiB"))

@pytest.mark.gpuheap_no_leaks(allow="1MiB")
def test_within_the_allowance():
    kept.append(gpuheap.heap().alloc("1MiB"))

@pytest.mark.gpuheap_peak("3MiB")
def test_too_high():
    first = gpuheap.heap().alloc("2MiB")
    gpuheap.heap().alloc("1.5MiB")

@pytest.mark.gpuheap_no_leaks
@pytest.mark.gpuheap_peak(limit="3MiB")
def test_clean(earlier):
    for _ in range(5):
        buffer = gpuheap.heap().alloc("1.5MiB")

@pytest.mark.gpuheap_no_leaks
def test_own_failure():
    buffer = gpuheap.heap().alloc("1MiB")
    raise KeyError("its own")

@pytest.mark.gpuheap_peak
def test_no_limit(): ...

@pytest.mark.gpuheap_peak("lots")
def test_wrong_limit(): ...

def test_unmarked():
    kept.append(gpuheap.heap().alloc("1MiB"))
"""

UNMARKED = """
import gpuheap._base.settings

def test_nothing_is_installed():
    assert gpuheap._base.settings._installed is None
"""


def run_pytest(folder, source):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "--strict-markers"]
    variables = environment(GPUHEAP_DRIVER="host")
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True).stdout


def test_marks_fail_the_right_tests_and_name_the_lines(tmp_path):
    output = run_pytest(tmp_path, MARKED)
    passed = {line.rpartition("::")[2] for line in output.splitlines() if line.startswith("PASSED")}
    assert passed == {"test_within_the_allowance", "test_clean", "test_unmarked"}
    file = tmp_path / "test_it.py"
    for text in (
        f"1.0 MiB was allocated and not freed:\n  {file}:11 (1.0 MiB in 1 block)",
        "The peak of 3.5 MiB is 512.0 KiB above the limit of 3.0 MiB:\n"
        f"  {file}:19 (2.0 MiB in 1 block)\n  {file}:20 (1.5 MiB in 1 block)",
        "KeyError: 'its own'",
        "gpuheap_peak takes one size",
        "Cannot read 'lots' as a size",
        "5 failed",
    ):
        assert text in output


def test_suite_without_marks_is_left_alone(tmp_path):
    assert "1 passed" in run_pytest(tmp_path, UNMARKED)
