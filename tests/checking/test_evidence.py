"""The rows in which the native checker's evidence reaches Python."""

import subprocess
import sys

import pytest

from gpuheap._checking.evidence import parse
from support.processes import environment

FILE = 'tally\n"é",\t\\end.py'
PROGRAM = f"""
import ctypes, sys, gpuheap
gpuheap.install(check=True)
exec(compile("ctypes.memset(gpuheap.malloc(8), 0, 9)", {FILE!r}, "exec"))
gpuheap.verify()
sys.stdout.buffer.write(gpuheap._core.evidence())
"""


@pytest.fixture(scope="module")
def rows():
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.check_output(command, env=environment(GPUHEAP_DRIVER="host"))


def test_file_name_arrives_as_it_is(rows):
    (tally,) = parse(rows).tallies
    assert (tally.what, tally.block.nbytes, tally.block.allocated_at.file) == ("overrun", 8, FILE)


def test_row_that_is_cut_short_is_dropped_and_earlier_rows_are_kept(rows):
    whole = parse(rows)
    for length in range(len(rows)):
        assert parse(rows + rows[:length]) == whole


def test_rows_after_a_failed_write_are_still_read(rows):
    whole = parse(rows)
    for length in range(len(rows)):
        assert parse(rows[:length] + rows + rows).tallies[-1] == whole.tallies[0]
