"""The checker without its command: `verify`, and pytest's option."""

import re

import pytest

TESTS = """
    import ctypes, gpuheap, pytest
    kept = gpuheap.malloc(64)

    @pytest.fixture
    def careless():
        yield
        ctypes.memset(kept - 1, 0, 1)

    def test_first_is_innocent():
        gpuheap.heap().alloc(4096)

    @pytest.mark.parametrize("again", range(2))
    def test_overruns_an_older_block(again):
        ctypes.memset(kept, 0, 65)

    def test_next_is_innocent():
        ctypes.memset(kept, 0, 64)

    def test_fails_by_itself_too():
        ctypes.memset(gpuheap.malloc(8), 0, 9)
        raise KeyError("its own")

    def test_fixture_errs(careless): ...
"""


@pytest.fixture
def outcomes(python, write):
    def run(*options):
        ran = python("-m", "pytest", "-v", *options, write("test_it.py", TESTS))
        return ran, re.findall(r"::test_(\w+)\S* (PASSED|FAILED|ERROR) ", ran.stdout)

    return run


def test_pytest_fails_the_test_that_made_the_error(outcomes):
    ran, results = outcomes("--gpuheap-check")
    assert results == [
        ("first_is_innocent", "PASSED"),
        *[("overruns_an_older_block", "FAILED")] * 2,
        ("next_is_innocent", "PASSED"),
        ("fails_by_itself_too", "FAILED"),
        ("fixture_errs", "PASSED"),
        ("fixture_errs", "ERROR"),
    ]
    for words in "KeyError: 'its own'", "a block of 8 bytes", "advice: unused at test_it.py:10":
        assert words in ran.stdout


def test_pytest_takes_suppressions_and_a_mode(outcomes, write):
    write("pytest.ini", "[pytest]\ngpuheap_suppress = out-of-bounds:test_it.py:2")
    _, results = outcomes("--gpuheap-mode", "guard")
    assert [name for name, outcome in results if outcome != "PASSED"] == ["fails_by_itself_too"]


def test_pytest_refuses_an_unknown_mode(outcomes):
    ran, _ = outcomes("--gpuheap-mode", "fast")
    assert (ran.returncode, "Unknown mode of checking 'fast'" in ran.stderr) == (4, True)


def test_verify_tells_each_finding_once_and_exit_tells_the_rest(python, write):
    program = """
        import ctypes, gpuheap
        gpuheap.install(check=True)
        block = gpuheap.heap().alloc(100)
        print(gpuheap.verify())
        ctypes.memset(block.ptr, 0, 104)
        (finding,) = found = gpuheap.verify()
        print(finding.kind, finding.offset, finding.allocated_at.line, gpuheap.verify() == [])
        print(found)
        ctypes.memset(block.ptr - 1, 0, 1)
    """
    ran = python(write("main.py", program))
    assert ran.stdout.splitlines()[:2] == ["No findings.", "out-of-bounds 100 3 True"]
    assert "4 bytes at offset 100" in ran.stdout
    assert ("offset -1" in ran.stderr, "offset 100" in ran.stderr) == (True, False)
    assert "2 errors: 1 block checked" in ran.stderr


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("verify()", "Call gpuheap.install(check=True) first"),
        ("install(check=3)", "Unknown mode of checking 3"),
        ("install(check='guard'); install(check='precise')", "in the mode 'guard' until it ends"),
    ],
)
def test_misuse_is_named(python, calls, cause):
    assert cause in python("-c", f"from gpuheap import *; {calls}").stderr
