import gzip
import os
import re
import struct

import pyarrow
import pytest

from gpuheap._analysis import loading
from gpuheap.trace import TraceError, read_events
from gpuheap.trace.files import is_recording
from gpuheap.trace.recording import UNKNOWN_OP, Recording, ops_of
from gpuheap.trace.schema import COLUMNS, HEADER_KEY, VERSION_KEY, Header, Op, schema_with
from support.scripted_traces import Script, own


@pytest.fixture
def script():
    script = Script(rank=3)
    for line in range(1, 101):
        script.free(script.alloc(line, own(line)))
    return script


@pytest.fixture
def whole(script, tmp_path):
    return script.save(tmp_path / "job.gpuheap")


def read(path):
    with Recording(path) as recording:
        rows = [row for batch in recording.batches() for row in batch.to_pylist()]
        return rows, recording.problem


def test_whole_recording_gives_its_header_and_every_row(script, whole):
    assert is_recording(whole)
    with Recording(whole) as recording:
        assert recording.header == script.header
    rows, problem = read(whole)
    assert [row["op"] for row in rows] == [row["op"] for row in script.rows] + ["end"]
    assert problem is None


def test_cut_anywhere_gives_a_prefix_or_a_cause(whole, tmp_path):
    content, (every_row, _) = whole.read_bytes(), read(whole)
    outcomes = set()
    for length in range(1, len(content), 97):
        (tmp_path / "cut").write_bytes(content[:length])
        try:
            rows, problem = read(tmp_path / "cut")
        except TraceError as error:
            outcomes.add(error.cause)
        else:
            assert rows == every_row[: len(rows)]
            assert problem is None or "cut short" in problem
            outcomes.add(problem)
    assert "The file is cut short or damaged within its header." in outcomes
    assert "The file is cut short. Its first 128 rows were read." in outcomes


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"op": None}, "has no op"),
        ({"op": "step", "time_ns": -1}, "has no time"),
        ({"op": "free", "nbytes": 8}, "has no block"),
        ({"op": "alloc", "block": 500}, "has no size"),
        ({"op": "upload", "nbytes": -8}, "has no size, or a negative one"),
        ({"op": "alloc", "block": 500, "nbytes": 2**63 - 1}, "has a size above 1.0 PiB"),
        ({"op": "frame", "stack": 64}, "defines a stack whose number does not rise"),
        ({"op": "frame", "stack": 500, "parent": 500}, "defines a stack whose parent is not"),
        ({"op": "frame", "stack": 500, "parent": 501}, "defines a stack whose parent is not"),
    ],
)
def test_rows_are_read_up_to_one_that_cannot_be_true(script, tmp_path, monkeypatch, row, fault):
    monkeypatch.setattr("gpuheap.trace.recording._PARTS_AT_ONCE", 1)
    script.rows[192] = {"time_ns": 0} | row
    rows, problem = read(script.save(tmp_path / "job"))
    assert len(rows) == 192
    assert re.fullmatch(f"The file is damaged: row 193 {fault}.* first 192 rows .*", problem)


@pytest.mark.parametrize("what", ["description", "body", "unpacked buffer"])
def test_huge_declared_size_is_damage(whole, what):
    content = whole.read_bytes()
    *_, last = pyarrow.ipc.MessageReader.open_stream(content)
    body, metadata = (content.rindex(part.to_pybytes()) for part in (last.body, last.metadata))
    at = {
        "description": metadata - 4,
        "body": content.index(struct.pack("<q", last.body.size), metadata),
        "unpacked buffer": body,
    }[what]
    whole.write_bytes(content[:at] + struct.pack("<i", 1 << 30) + content[at + 4 :])
    rows, problem = read(whole)
    assert len(rows) == 256
    assert "a batch declares 1.0 GiB, and the limit is 128.0 MiB" in problem


def test_dictionary_that_grows_from_batch_to_batch_is_damage(tmp_path):
    options = pyarrow.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pyarrow.ipc.new_stream(tmp_path / "job", schema_with(Header()), options=options) as file:
        for ops in ["step"], ["step", "end"]:
            rows = [{"time_ns": 0, "op": op} for op in ops]
            file.write_batch(pyarrow.RecordBatch.from_pylist(rows, COLUMNS))
    assert "extends the dictionary" in read(tmp_path / "job")[1]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("trace.recording.MOST_ROWS", 301, "over 301 rows"),
        ("_analysis.loading._BYTES_A_ROW", 2**40, "302 rows takes about 302.0 TiB of memory"),
        ("_analysis.loading.MOST_STACKS", 99, "over 99 stacks"),
    ],
)
def test_recording_past_a_limit_is_refused(script, monkeypatch, limit, value, cause):
    monkeypatch.setattr(f"gpuheap.{limit}", value)
    with pytest.raises(TraceError, match=cause):
        script.explained()


def test_sizes_whose_sum_would_wrap_are_refused(script):
    for _ in range(2**13):
        script.alloc(2**50)
    with pytest.raises(TraceError, match="live blocks add up to more"):
        script.explained(rows_per_batch=10_000)


def test_number_that_two_blocks_have_is_damage(script):
    script.alloc(8, block=5)
    assert script.explained().notes == ["Found 1 block with the number of another."]


def test_deep_stack_and_long_text_are_shortened_and_keep_their_site(tmp_path):
    script, depth = Script(), loading.DEEPEST_STACK + 50
    for stack in range(1, depth + 1):
        library = None if stack == depth - 10 else "torch"
        script.add("frame", stack=stack, parent=stack - 1, line=stack, library=library)
    script.rows[-1]["file"] = "x" * 100_000
    with Recording(script.save(tmp_path / "job", rows_per_batch=10_000)) as recording:
        stacks = loading.load(recording).stacks
    assert stacks.path(depth) == [*range(1, loading.DEEPEST_STACK), depth]
    assert stacks.contexts[depth].site.line == depth - 10
    assert stacks.calls[depth].file == "x" * loading.LONGEST_TEXT


def test_replay_shares_streams_beyond_the_limit_and_bounds_live_blocks(tmp_path, monkeypatch):
    script = Script()
    for handle in range(2, 1500):
        script.alloc(8, stream=handle)
    path = script.save(tmp_path / "job", rows_per_batch=10_000)
    assert {event.stream for event in read_events(path)} == set(range(1, 1025))
    monkeypatch.setattr("gpuheap.trace.events.MOST_LIVE_BLOCKS", 1000)
    with pytest.raises(TraceError, match="Over 1,000 blocks are live"):
        list(read_events(path))


def test_two_recordings_in_one_file_are_not_taken_for_one(whole):
    whole.write_bytes(whole.read_bytes() * 2)
    assert "damaged" in read(whole)[1]


def test_op_of_a_later_release_is_marked(script, tmp_path):
    script.add("launch")
    with Recording(script.save(tmp_path / "job", rows_per_batch=1000)) as recording:
        assert ops_of(next(recording.batches()))[-2:].tolist() == [UNKNOWN_OP, Op.END]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"op,id\n", "not a recording"), (gzip.compress(b"x"), "with gzip")],
    ids=["empty", "text", "archive"],
)
def test_other_file_is_refused(tmp_path, content, cause):
    (tmp_path / "other").write_bytes(content)
    assert not is_recording(tmp_path / "other")
    with pytest.raises(TraceError, match=f"other: .*{cause}"):
        Recording(tmp_path / "other")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (COLUMNS, "not a recording of gpuheap's"),
        (COLUMNS.with_metadata({VERSION_KEY: "2"}), "format 2.*Upgrade"),
        (COLUMNS.with_metadata({VERSION_KEY: "1"}), "header is damaged"),
        (COLUMNS.with_metadata({VERSION_KEY: "1", HEADER_KEY: '{"rank": []}'}), "damaged"),
        (COLUMNS.with_metadata({VERSION_KEY: "1", HEADER_KEY: '{"started": NaN}'}), "damaged"),
        (schema_with(Header(dropped_peak_live_bytes=10**400)), "header is damaged"),
        (COLUMNS.remove(2).with_metadata({VERSION_KEY: "1", HEADER_KEY: "{}"}), "damaged"),
    ],
)
def test_other_arrow_stream_is_refused(tmp_path, schema, cause):
    pyarrow.ipc.new_stream(str(tmp_path / "other"), schema).close()
    with pytest.raises(TraceError, match=cause):
        Recording(tmp_path / "other")


def test_missing_file_folder_and_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert not any(is_recording(tmp_path / name) for name in ["missing", ".", "pipe"])
    with pytest.raises(TraceError, match="No such file"):
        Recording(tmp_path / "missing")
    with pytest.raises(TraceError, match="Is a directory"):
        Recording(tmp_path)
