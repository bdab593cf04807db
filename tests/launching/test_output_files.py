"""No command or call destroys a file but an earlier output of the same kind, nor an input."""

import fcntl
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pytest

from gpuheap import InvalidArgumentError, record
from gpuheap._launching.inputs import outputs_beside
from gpuheap._outputs import Outputs
from gpuheap._outputs.kinds import JSON, PAGE, SNAPSHOT, TRACE
from gpuheap.cli.reporting import Targets, report
from support.recordings import header_of, peak_of
from support.scripted_traces import Script

pytestmark = pytest.mark.usefixtures("clean_slate")

TESTS = Path(__file__).parents[1]
# As the release wrote them, but that the page is cut off after its title.
RELEASED = {
    TRACE: (TESTS / "traces/format-1.gpuheap").read_bytes(),
    JSON: (TESTS / "outputs/0.1.0.json").read_bytes(),
    PAGE: (TESTS / "outputs/0.1.0.html").read_bytes(),
    SNAPSHOT: (TESTS / "outputs/0.1.0.pickle").read_bytes(),
}
TABLE = "id,lower,upper,size\na,0,1,256\n"
ALLOCATES = "import gpuheap; gpuheap.malloc(7)"
FORKS = "import os\nos.wait() if os.fork() else gpuheap.malloc(1)"


def arrow_stream():
    sink, table = pyarrow.BufferOutputStream(), pyarrow.table({"text": ["gpuheap.format"]})
    with pyarrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write(table)
    return sink.getvalue().to_pybytes()


USERS_OWN = {
    "text": b"\n",
    "json": json.dumps({"version": "1", "driver": "cuda", "rate": 3}, indent=2).encode(),
    "log that begins with a result": RELEASED[JSON] + b"loss 0.3\n",
    "page about gpuheap": "<!doctype html>\n<title>Notes · gpuheap</title>".encode(),
    "arrow": arrow_stream(),
    "pytorch's snapshot": pickle.dumps(
        {"segments": [{"device": 0, "address": 0, "total_size": 2}], "device_traces": [[]]}
    ),
    "pytorch's snapshot after empty_cache": pickle.dumps(
        {"segments": [], "device_traces": [[{"action": "segment_alloc"}]]}
    ),
    "pickle of a huge string": b"\x80\x04\x8d" + (2**62).to_bytes(8, "little"),
}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def project(write):
    write("train.py", "open('ran', 'w')")
    Path(write("job.sh", "#!/bin/sh\ntouch ran\n")).chmod(0o755)
    write("cfg.json", '{"rate": 3}')
    write("a.csv", TABLE)
    write("b.csv", TABLE)
    write("package/__init__.py", "")
    write("package/train.py", "open('ran', 'w')")
    for name in "old.gpuheap", "job.rank1.gpuheap":
        Path(name).write_bytes(RELEASED[TRACE])
    Path("old.json").write_bytes(RELEASED[JSON])
    Path("soft.json").symlink_to("old.json")
    Path("hard.json").hardlink_to("old.json")
    Path("dangling").symlink_to("X")


@pytest.mark.parametrize(
    "command",
    [
        "run -o job.sh -- ./job.sh",
        "run -o cfg.json train.py cfg.json",
        "run -o cfg.json train.py",
        "run -o old.gpuheap train.py old.gpuheap",
        "run -o job.gpuheap train.py job.rank1.gpuheap",
        "run -o X --json X train.py",
        "run -o dangling --json package/../X train.py",
        "run -o job.json --json job.rank2.json train.py",
        "run -o /dev/stdout train.py",
        "run --json soft.json train.py hard.json",
        "run --json new.json train.py --out=new.json",
        "run --json old.json -o cfg.json train.py",
        "run --json package/__init__.py -m package.train",
        "check --html old.gpuheap train.py",
        "check --html X --json X train.py",
        "replay --json a.csv b.csv",
        "report --snapshot old.json old.gpuheap",
        "report --html /dev/stdout --json - old.gpuheap",
        "doctor --json cfg.json",
    ],
)
def test_command_is_refused_before_its_work_and_changes_nothing(refused, project, command):
    before = contents()
    assert "would overwrite" in refused(*command.split())
    assert contents() == before


@pytest.mark.parametrize(
    "words",
    [
        ["--from=old.json"],
        ["data.from=./hard.json"],
        ["-isoft.json"],
        ["@old.json"],
        ["--from", "a.csv,old.json"],
        ["-c", "python train.py 'old.json'; echo done"],
        ["-lc", "python train.py <old.json"],
    ],
    ids=str,
)
def test_path_is_found_inside_a_programs_word(project, words):
    with pytest.raises(InvalidArgumentError, match="also given to the program"):
        outputs_beside(["sh", *words]).claim("--json", "old.json", JSON)


def test_words_that_only_resemble_the_path_are_no_reason_to_refuse(project):
    words = ["sh", "-c", "it's", "about old.json", "x" * 5000, ".", "", "other/old.json"]
    outputs_beside(words).claim("--json", "old.json", JSON).write(b"new")
    assert Path("old.json").read_text() == "new"


def test_programs_standard_input_is_an_input(gpuheap, project):
    with Path("old.json").open() as given:
        result = gpuheap("run", "--json", "old.json", "train.py", stdin=given)
    assert (result.returncode, Path("old.json").read_bytes()) == (2, RELEASED[JSON])


def test_record_refuses_a_script(project):
    with pytest.raises(InvalidArgumentError, match=r"record would overwrite train\.py"):
        record("train.py").__enter__()
    assert Path("train.py").read_text() == "open('ran', 'w')"


@pytest.mark.parametrize("kind", RELEASED, ids=lambda kind: kind.noun)
def test_only_a_released_output_of_the_same_kind_is_overwritten(kind):
    path = Path("file")
    for content in [*USERS_OWN.values(), *(RELEASED[each] for each in RELEASED if each != kind)]:
        path.write_bytes(content)
        with pytest.raises(InvalidArgumentError, match=f"no {kind.noun} that gpuheap wrote"):
            Outputs().claim("-o", path, kind)
        assert path.read_bytes() == content
    path.write_bytes(RELEASED[kind])
    Outputs().claim("-o", path, kind).write(b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("blocks", [0, 3])
def test_report_overwrites_what_it_wrote_before(blocks):
    script = Script()
    for _ in range(blocks):
        script.alloc(512)
    traces, targets = [script.save(Path("job"))], Targets(Path("page"), "json", Path("pickle"))
    report(traces, targets, None, 8)
    first = contents()
    report(traces, targets, None, 8)
    assert contents() == first


def test_run_overwrites_what_it_wrote_before(gpuheap, write):
    for nbytes in 5, 3:
        script = write("job.py", f"import gpuheap; gpuheap.malloc({nbytes})")
        assert gpuheap("run", "-o", "job", "--json", "out", script).returncode == 0
        assert peak_of("job") == json.loads(Path("out").read_text())["peak_live_bytes"] == nbytes


def test_file_keeps_its_links_and_its_mode(project):
    Path("old.json").chmod(0o640)
    Outputs().claim("--json", "soft.json", JSON).write(b"new")
    assert (Path("hard.json").read_text(), Path("old.json").stat().st_mode) == ("new", 0o100640)
    assert Path("soft.json").is_symlink()


def test_temporary_files_are_read_through_the_descriptors_that_made_them(gpuheap, write):
    with tempfile.NamedTemporaryFile() as trace, tempfile.TemporaryFile() as nameless:
        words = ["-o", trace.name, "--json", f"/dev/fd/{nameless.fileno()}"]
        gpuheap("run", *words, write("job.py", ALLOCATES), pass_fds=[nameless.fileno()])
        nameless.seek(0)
        assert json.load(nameless)["peak_live_bytes"] == 7
        assert peak_of(f"/dev/fd/{trace.fileno()}") == 7


@pytest.mark.parametrize(
    "command",
    [
        "replay --json old.json cfg.json",
        "report --json old.json cfg.json",
        "run --json old.json -o old.gpuheap -- ./no-program",
        "run --json new.json -o new.gpuheap -- ./no-program",
        "run --json old.json -o old.gpuheap --max-trace-size 1 train.py",
        "check --json old.json --html old.html -- ./no-program",
    ],
)
def test_command_that_fails_leaves_earlier_outputs_and_makes_none(refused, project, write, command):
    Path(write("no-program", "Neither a script nor machine code.")).chmod(0o755)
    Path("old.html").write_bytes(RELEASED[PAGE])
    before = contents()
    assert "would overwrite" not in refused(*command.split())
    assert contents() == before


def test_earlier_output_survives_a_full_disk(gpuheap, project):
    def allow_a_little_more():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    Path("old.html").write_bytes(RELEASED[PAGE])
    result = gpuheap("report", "--html", "old.html", "old.gpuheap", preexec_fn=allow_a_little_more)
    assert (result.returncode, "File too large" in result.stderr) == (2, True)
    assert Path("old.html").read_bytes() == RELEASED[PAGE]


def test_files_that_the_job_writes_stay_and_the_outputs_go_beside_them(gpuheap, write):
    program = """
        import gpuheap, pathlib
        for name in "out.json", "out.1.json", "job.bin":
            pathlib.Path(name).write_text("the job's")
        gpuheap.malloc(7)
    """
    result = gpuheap("run", "--json", "out.json", "-o", "job.bin", write("job.py", program))
    assert {Path(name).read_text() for name in ["out.json", "out.1.json", "job.bin"]} == {
        "the job's"
    }
    assert json.loads(Path("out.2.json").read_text())["traces"] == [str(Path.cwd() / "job.1.bin")]
    assert peak_of("job.1.bin") == 7
    assert (result.returncode, result.stderr.count("Something else has written")) == (0, 2)


def test_file_that_the_job_writes_over_its_trace_stays(gpuheap, write):
    program = """
        import contextlib, gpuheap, os, pathlib, pyarrow.compute
        gpuheap.malloc(1)
        def has_rows():
            with contextlib.suppress(pyarrow.ArrowInvalid, OSError):
                return pyarrow.ipc.open_stream("model.bin").read_all().filter(is_alloc).num_rows
        is_alloc = pyarrow.compute.field("op") == "alloc"
        while not has_rows():  # From then on the writer has nothing to write.
            os.sched_yield()
        pathlib.Path("model.bin").write_text("weights")
        gpuheap.malloc(2)
    """
    result = gpuheap("run", "-o", "model.bin", write("job.py", program))
    assert (result.returncode, Path("model.bin").read_bytes()) == (0, b"weights")
    assert "Something else has written to the file" in result.stderr


def test_ranks_trace_passes_over_a_users_file_and_a_running_recording(gpuheap, write):
    write("job.rank1.bin", "weights")
    write("job.py", ALLOCATES)
    for rank in 2, 3:
        Path(f"job.rank{rank}.bin").write_bytes(RELEASED[TRACE])
    ranks = f"for rank in 1 2 3; do RANK=$rank {sys.executable} job.py; done; true"
    with Path("job.rank2.bin").open() as being_written:
        fcntl.flock(being_written, fcntl.LOCK_EX)
        gpuheap("run", "-o", "job.bin", "--", "sh", "-c", ranks)
    assert Path("job.rank1.bin").read_text() == "weights"
    assert Path("job.rank2.bin").read_bytes() == RELEASED[TRACE]
    assert list(map(peak_of, ["job.rank3.bin", *Path().glob("job.rank[12].pid*.bin")])) == [7] * 3


def test_rewrite_under_a_size_cap_takes_no_name_that_is_in_use(gpuheap, write):
    write(".job.new", "mine")
    write("job.py", "import gpuheap\nfor n in range(20_000): gpuheap.heap().alloc(n)")
    gpuheap("run", "-o", "job", "--max-trace-size", "64KiB", "job.py")
    assert header_of("job")["dropped_rows"] > 0
    assert {path.name: path.read_text() for path in Path().glob(".*")} == {".job.new": "mine"}


@pytest.mark.parametrize("path", ["-", "/dev/stdout", "/dev/fd/1", "log"])
def test_json_for_standard_output_is_added_to_its_file(start, write, path):
    with Path(write("log", "earlier\n")).open("a") as log:
        assert start("replay", "--json", path, write("a.csv", TABLE), stdout=log).wait() == 0
    assert json.loads(Path("log").read_text().removeprefix("earlier\n"))["fits"]


def test_null_device_takes_every_output_and_gets_no_siblings(gpuheap, write):
    words = ["-o", os.devnull, "--json", os.devnull, write("job.py", f"{ALLOCATES}\n{FORKS}")]
    result = gpuheap("run", *words, stdin=subprocess.DEVNULL)
    assert (result.returncode, "null." in result.stderr) == (0, False)


def test_outputs_may_go_to_pipes(start, write):
    os.mkfifo("fifo")
    reading, writing = os.pipe()
    words = ["-o", f"/dev/fd/{writing}", "--json", "fifo", write("job.py", ALLOCATES)]
    job = start("run", *words, pass_fds=[writing])
    os.close(writing)
    with Path("fifo").open() as fifo, os.fdopen(reading, "rb") as pipe:
        Path("job").write_bytes(pipe.read())
        assert json.load(fifo)["peak_live_bytes"] == peak_of("job") == 7
    assert job.wait() == 0


def test_benchmarks_merge_into_results_and_into_no_other_json(project, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent)
    from benchmarks import figures

    for part in "one", "two":
        figures.save(Path("results.json"), part, [])
    assert list(json.loads(Path("results.json").read_text())) == ["one", "two"]
    with pytest.raises(InvalidArgumentError, match="--results would overwrite"):
        figures.save(Path("cfg.json"), "one", [])
