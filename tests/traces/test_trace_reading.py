import bz2
import gzip
import io
import lzma
import tracemalloc
import zipfile
import zlib
from collections import deque
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest

from gpuheap.trace import Event, TraceError, lifetime_table, open_trace, read_events, table

TRACES = Path(__file__).parents[2] / "benchmarks" / "traces"
RECORDING = Path(__file__).with_name("format-1.gpuheap")

HEADER = "op,id,bytes,stream\n"
EVENTS = HEADER + "alloc,7,4096,0\nalloc,8,1500000,94\nfree,7,4096,0\nalloc,7,0,95\n"
TABLE_HEADER = "id,lower,upper,size\n"
LIFETIMES = TABLE_HEADER + "late,5,9,300\nearly,0,5,100\nlong,0,12,2000000\n"


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "trace.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    return lambda content: list(read_events(save(content)))


def without_lines(events):
    return [event._replace(line=0) for event in events]


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


def test_event_trace_numbers_its_blocks_and_streams(read):
    assert read(EVENTS) == [
        Event("alloc", 0, 4096, 0, 2),
        Event("alloc", 1, 1_500_000, 1, 3),
        Event("free", 0, 4096, 0, 4),
        Event("alloc", 2, 0, 2, 5),
    ]


@pytest.mark.parametrize("free", ["free,a,64,0x7f00", "free,a,64,0", "free,a,,", "free,a,0,0"])
def test_free_has_the_size_and_stream_of_its_allocation(read, free):
    assert read(f"{HEADER}alloc,a,64,0x7f00\n{free}")[1] == Event("free", 0, 64, 1, 3)


@pytest.mark.parametrize("zero", ["0", "0.0", "0x0", "00"])
def test_any_spelling_of_zero_is_the_default_stream(read, zero):
    assert read(f"{HEADER}alloc,a,64,{zero}")[0].stream == 0


def test_lifetime_table_plays_in_time_order_with_frees_first(read):
    assert [(event.op, event.nbytes, event.line) for event in read(LIFETIMES)] == [
        ("alloc", 100, 3),
        ("alloc", 2_000_000, 4),
        ("free", 100, 3),
        ("alloc", 300, 2),
        ("free", 300, 2),
        ("free", 2_000_000, 4),
    ]


def test_id_that_looks_like_a_comment_is_a_block(read):
    assert len(read(TABLE_HEADER + "#1,0,5,100\n")) == 2


def test_recorded_trace_has_the_peak_that_pytorch_saw():
    events = read_events(TRACES / "resnet_multiscale.csv.xz")
    live = accumulate(event.nbytes if event.op == "alloc" else -event.nbytes for event in events)
    assert max(live) / 2**20 == pytest.approx(7095, abs=1)


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "padded xz streams": lambda text: bytes(20_000).join(
        lzma.compress(line.encode(), preset=0) for line in [*text.splitlines(keepends=True), ""]
    ),
    "markdown fence": lambda text: f"```csv\n{text}```\n",
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-16 in gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-le"),
    "latin-1 title": lambda text: f"Größen\n{text}".encode("latin-1"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "aligned with spaces": lambda text: text.replace(",", "   "),
    "padded": lambda text: text.replace(",", " , "),
    "upper case": str.upper,
    "quoted": lambda text: each_line(text, lambda line: '"' + line.replace(",", '","') + '"'),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "title": lambda text: f'Run 3, "final\n\n{text}',
    "comments": lambda text: f"# {text}# the end, at last\n",
    "repeated header": lambda text: text + text.splitlines()[0],
    "reordered": lambda text: each_line(text, lambda line: ",".join(line.split(",")[::-1])),
    "extra columns": lambda text: each_line(text, lambda line: f'x,{line},"a, b",'),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("text", [EVENTS, LIFETIMES], ids=["events", "lifetimes"])
def test_file_reads_the_same_however_it_was_saved(read, text, form):
    assert without_lines(read(SAVED_AS[form](text))) == without_lines(read(text))


@pytest.mark.parametrize(
    "size", ["1500000.0", "1500000,00", "1,500,000", "1.500.000", "1 500 000", "1.500000e+06"]
)
def test_number_with_one_reading_is_accepted(read, size):
    assert read(f'{HEADER}alloc,1,"{size}",0')[0].nbytes == 1_500_000


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (HEADER + "malloc,1,8,0", 2, "'malloc' is neither"),
        (HEADER + "Total,,8,", 2, "'Total' is neither"),
        (HEADER + "alloc,1,8", 2, "4 cells but found 3"),
        (HEADER + "alloc,1,1,024,0", 2, "4 cells but found 5"),
        (HEADER + "alloc,,8,0", 2, "'id' cell is empty"),
        (HEADER + "alloc,1,8,", 2, "'stream' cell is empty"),
        (HEADER + "alloc,1,-8,0", 2, "negative"),
        (HEADER + "alloc,1,8.5,0", 2, "not a whole number"),
        (HEADER + "alloc,1,1.024,0", 2, "ambiguous"),
        (HEADER + "alloc,1,1.54E+08,0", 2, "lacks its last digits"),
        (HEADER + f"alloc,1,{2**64},0", 2, "too large"),
        (HEADER + f"alloc,1,{'9' * 5000},0", 2, "over 256 characters"),
        (HEADER + "alloc,1,8,0\nalloc,1,8,0", 3, "still live from line 2"),
        (HEADER + "alloc,1,8,0\nfree,1,8,0\nfree,1,8,0", 4, "already freed"),
        (HEADER + "alloc,1,8,0\nfree,1,9,0", 3, "line 2 allocated 8"),
        (HEADER + 'alloc,1,8,"0\nalloc,2,8,0\n', 2, "never closed"),
        (HEADER + "alloc,1,8,0\n\0\0\0", 3, "binary data"),
        (HEADER + "".join(f"alloc,{n},8,{n}\n" for n in range(2000)), 1027, "1,024 streams"),
        ('Title\n\nop,id,bytes,stream,note\n\nalloc,1,8,0,"a\nb"\nfree,2,8,0,', 7, "never alloc"),
        (TABLE_HEADER + "a,5,5,8", 2, "never lives"),
        (TABLE_HEADER + "a,0,5,8\nTotal,0,5,8", 3, "row of totals"),
        (TABLE_HEADER + "a,0,soon,8", 2, "'soon' in the column 'upper'"),
        (TABLE_HEADER + "a,0,5,8\na,5,9,8", 3, "taken by line 2"),
        ("Title\nop,id,size,stream\n", 2, "lacks the column 'bytes'"),
        ("op,id,bytes,stream,Bytes\n", 1, "Two columns are named 'bytes'"),
        ("op,id,bytes,stream,lower,upper,size\n", 1, "fits two formats"),
        ("alloc,1,8,0\n", 1, "no header"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_row_is_named_by_file_line_and_cause(read, text, line, cause):
    with pytest.raises(TraceError, match=rf"trace\.csv, line {line}: .*{cause}"):
        read(text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(EVENTS.encode())[:-12], "truncated"),
        (lzma.compress(EVENTS.encode())[:-12], "truncated"),
        (gzip.compress(EVENTS.encode())[:-8] + bytes(8), "corrupt"),
        (gzip.compress(EVENTS.encode())[:10] + b"\xff" * 40, "corrupt"),
        (lzma.compress(EVENTS.encode())[:30] + bytes(90), "corrupt"),
        (lzma.compress(EVENTS.encode()) + lzma.compress(b"free")[:30] + bytes(90), "corrupt"),
        (EVENTS.encode("utf-16")[:-1], "not valid utf-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_content_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(TraceError, match=rf"trace\.csv: .*{cause}"):
        read(content)


def zipped(text):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("sheet1.xml", text)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(RECORDING.read_bytes()), "A recording cannot be compressed"),
        (bz2.compress(EVENTS.encode()), "bzip2"),
        (zipped(EVENTS), "workbook"),
    ],
    ids=["recording", "bzip2", "workbook"],
)
def test_binary_file_is_refused_with_the_remedy(read, content, cause):
    with pytest.raises(TraceError, match=rf"trace\.csv, line 1: This is binary data.*{cause}"):
        read(content)


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "No such file"), (".", "directory")])
def test_file_that_cannot_be_opened_is_refused(tmp_path, name, cause):
    with pytest.raises(TraceError, match=cause):
        next(read_events(tmp_path / name))


def test_lifetime_table_too_large_to_sort_is_refused(read, monkeypatch):
    monkeypatch.setattr(lifetime_table, "MOST_BLOCKS", 2)
    with pytest.raises(TraceError, match="line 4: The table has over 2 blocks"):
        read(LIFETIMES)


def test_event_trace_with_too_many_live_blocks_is_refused(read, monkeypatch):
    monkeypatch.setattr("gpuheap.trace.events.MOST_LIVE_BLOCKS", 2)
    assert len(read(EVENTS)) == 4
    with pytest.raises(TraceError, match="line 6: Over 2 blocks are live"):
        read(EVENTS + "alloc,9,8,0")


def test_xz_that_needs_a_gigabyte_is_refused(read):
    packed = bytearray(lzma.compress(EVENTS.encode()))
    packed[16] = 36  # The size of the dictionary, in the first block's header.
    packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
    with pytest.raises(TraceError, match=r"over 256\.0 MiB of memory"):
        read(packed)


@pytest.mark.parametrize(
    ("limit", "most"), [("LONGEST_GAP_LINES", 8), ("LONGEST_GAP_CHARACTERS", 8 * len(HEADER))]
)
@pytest.mark.parametrize("filler", [" " * 18, "," * 18, "#" * 18, HEADER.strip()])
def test_long_stretch_without_data_is_refused(read, monkeypatch, filler, limit, most):
    monkeypatch.setattr(table, limit, most)
    gap = f"{filler}\n" * 8
    assert len(read(f"{HEADER}{gap}alloc,1,8,0\n{gap}alloc,2,8,0\n")) == 2
    with pytest.raises(TraceError, match=r"line 3: .* hold no data"):
        read(f"{HEADER}alloc,1,8,0\n{gap}{filler}\nalloc,2,8,0\n")


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("pack", [gzip.compress, partial(lzma.compress, preset=0)])
@pytest.mark.parametrize("filler", [b"x", b'"\n",'], ids=["line", "quoted record"])
def test_endless_row_is_refused_in_bounded_memory(save, peak_memory, filler, pack):
    path = save(pack(HEADER.encode()) + pack(filler * 2**20) * 200)
    tracemalloc.reset_peak()
    with pytest.raises(TraceError, match=r"line 2: .*65,536 characters"):
        list(read_events(path))
    assert peak_memory() < 2 << 20


def test_event_trace_is_streamed(save, peak_memory):
    path = save(HEADER + "".join(f"alloc,{n},8,0\nfree,{n},8,0\n" for n in range(40_000)))
    tracemalloc.reset_peak()
    (last,) = deque(read_events(path), maxlen=1)
    assert last.line == 80_001
    assert peak_memory() < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("header", "row"), [(HEADER, "alloc,{0},8,0\n"), (TABLE_HEADER, "{0},0,1,8\n")]
)
def test_progress_rises_to_one(save, header, row):
    with open_trace(save(header + "".join(map(row.format, range(5000))))) as trace:
        shares = [trace.share_done() for _ in trace.events]
        assert trace.share_done() == 1
    assert shares == sorted(shares)
    assert shares[0] < 0.5
