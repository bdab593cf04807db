"""What a size cap keeps: the size, the meaning of the rows, and the file's other properties."""

import os
import stat

import pytest

import gpuheap
from gpuheap._recording.writer.successor import Successor
from support import KiB
from support.recordings import header_of, peak_of, rows_of, stacks_of
from support.users import NOBODY, needs_root

CAP = 128 * KiB


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "job.gpuheap").touch()
    return path


def churn(heap):
    for turn in range(30_000):
        heap.alloc(1 + turn)


def record_past_the_cap(host, path, meanwhile=lambda: None):
    with gpuheap.record(path, max_size=CAP):
        churn(host.heap())
        meanwhile()
        churn(host.heap())


def assert_rewritten(path):
    assert header_of(path)["dropped_rows"] > 0
    assert rows_of(path)[-1]["op"] == "end"
    assert path.stat().st_size <= CAP


def test_cap_holds_where_each_allocation_has_a_new_stack(host, trace):
    def left(path):
        branch(2 * path)

    def right(path):
        branch(2 * path + 1)

    def branch(path):
        """The size of each block spells the calls that led to it."""
        heap.alloc(path)
        if path == 1000:
            kept.append(heap.alloc(path, name="kept"))
        if path < 2**14:
            left(path)
            right(path)

    heap, kept = host.heap(), []
    with gpuheap.record(trace, max_size=CAP):
        for _ in range(2):  # The second time, stacks come back that the file has dropped.
            branch(1)
    assert_rewritten(trace)
    stacks, bits = stacks_of(trace), {"left": "0", "right": "1"}
    blocks = [*rows_of(trace, "alloc"), *(row for row in rows_of(trace, "live") if "name" in row)]
    assert len(blocks) > 100
    assert sum(row.get("name") == "kept" for row in blocks) == 2
    for row in blocks:
        calls = (frame["name"].rpartition(".")[2] for frame in stacks[row["stack"]])
        assert int("1" + "".join(bits.get(call, "") for call in calls), 2) == row["nbytes"]
    assert list(stacks)[1:] == list(range(1, len(stacks)))


def test_cap_holds_when_live_blocks_take_half_of_it(host, trace):
    heap = host.heap()
    with gpuheap.record(trace, max_size=CAP):
        kept = [heap.alloc(8, name=os.urandom(16).hex()) for _ in range(2500)]
        churn(heap)
    assert_rewritten(trace)
    assert sum("name" in row for row in rows_of(trace, "live")) == len(kept)


def test_live_blocks_that_need_more_than_the_cap_are_all_kept(host, trace):
    heap = host.heap()
    with gpuheap.record(trace, max_size=CAP):
        kept = [heap.alloc(8, name=os.urandom(16).hex()) for _ in range(15_000)]
    assert trace.stat().st_size > CAP
    assert peak_of(trace) >= 8 * len(kept)


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_mode_stays_and_a_symbolic_link_is_followed(host, trace, mode):
    (link := trace.with_name("link.gpuheap")).symlink_to(trace)
    record_past_the_cap(host, link, meanwhile=lambda: trace.chmod(mode))
    assert_rewritten(trace)
    assert (link.readlink(), stat.S_IMODE(trace.stat().st_mode)) == (trace, mode)


@needs_root
def test_owner_and_group_stay(host, trace):
    os.chown(trace, NOBODY, NOBODY)
    record_past_the_cap(host, trace)
    assert_rewritten(trace)
    assert (trace.stat().st_uid, trace.stat().st_gid) == (NOBODY, NOBODY)


def test_extended_attributes_stay(host, trace):
    try:
        os.setxattr(trace, "user.project", b"ours")
    except OSError:
        pytest.skip("needs extended attributes")
    record_past_the_cap(host, trace)
    assert os.getxattr(trace, "user.project") == b"ours"


def test_second_name_of_the_file_stays_one(host, trace):
    (other := trace.with_name("other.gpuheap")).hardlink_to(trace)
    record_past_the_cap(host, trace)
    assert_rewritten(trace)
    assert other.samefile(trace)
    assert set(trace.parent.iterdir()) == {trace, other}


def test_new_contents_are_private_and_spare_a_file_that_has_taken_the_path(trace):
    moved = trace.with_name("moved.gpuheap")
    with trace.open("wb", buffering=0) as original:
        original.write(b"old and long")
        successor = Successor(original, trace)
        assert stat.S_IMODE(os.fstat(successor.file.fileno()).st_mode) == 0o600
        successor.file.write(b"new")
        trace.rename(moved)
        trace.write_text("notes")
        successor.take_over().write(b" and more")
        successor.close()
    assert {path.name: path.read_text() for path in trace.parent.iterdir()} == {
        moved.name: "new and more",
        trace.name: "notes",
    }
