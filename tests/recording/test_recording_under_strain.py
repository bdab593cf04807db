"""A recording that lacks something costs the job nothing, and says what it has left out."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from support import KiB, MiB
from support.recordings import header_of, rows_of

ALLOCATES = """
    import gpuheap
    for _ in range(200_000):
        gpuheap.heap().alloc(8)
    print("done")
"""

FORKS = """
    import os, sys, gpuheap
    gpuheap.malloc(1)
    (started, has_started), (may_end, let_end) = os.pipe(), os.pipe()
    for _ in range(children := int(sys.argv[1])):
        if os.fork() == 0:
            os.close(let_end)
            gpuheap.malloc(2)
            os.write(has_started, b".")
            os.read(may_end, 1)
            os._exit(0)
        os.read(started, 1)
    while sum(name.endswith(".gpuheap") for name in os.listdir()) <= children:
        os.sched_yield()
    for _ in range(1000):
        gpuheap.malloc(1)
    os.close(let_end)
    for _ in range(children):
        os.wait()
"""


def limited(kind, most):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (most, most)), "timeout": 120}


@pytest.fixture
def on_small_disk(clean_slate):
    """Run a shell command that has a file system of its own in the folder `small`."""

    def run(size, command):
        script = f"mount -t tmpfs -o size={size} none small && {command}"
        words = ["unshare", "-rm", "sh", "-c", script.replace("GPUHEAP", '"$0" -m gpuheap')]
        return subprocess.run([*words, sys.executable], capture_output=True, text=True, check=False)

    Path("small").mkdir()
    if run("4k", "true").returncode != 0:
        pytest.skip("needs a mount namespace")
    return run


@pytest.mark.parametrize("cap", [[], ["--max-trace-size", "1MiB"]], ids=["whole", "capped"])
def test_sixty_children_are_recorded_with_few_descriptors(gpuheap, write, cap):
    words = "run", "-o", "job.gpuheap", *cap, write("job.py", FORKS), "60"
    assert gpuheap(*words, **limited(resource.RLIMIT_NOFILE, 128)).returncode == 0
    assert len(rows_of("job.gpuheap", "alloc")) == 1001
    assert [len(rows_of(path, "alloc")) for path in Path().glob("job.pid*")] == [1] * 60


def test_children_beyond_the_descriptors_are_named_and_the_rest_is_whole(gpuheap, write):
    words = "run", "-o", "job.gpuheap", write("job.py", FORKS), "40"
    result = gpuheap(*words, **limited(resource.RLIMIT_NOFILE, 48))
    assert len(rows_of("job.gpuheap", "alloc")) == 1001
    left_out = [path for path in Path().glob("job.pid*") if not rows_of(path, "alloc")]
    assert 0 < len(left_out) < 40
    for path in left_out:
        assert f"Process {header_of(path)['pid']} is not recorded" in result.stderr
    assert "ulimit -n" in gpuheap("report", "job.gpuheap", left_out[0]).stdout


def test_process_with_no_descriptor_left_is_named_in_its_trace(gpuheap, write):
    program = """
        import contextlib, os, gpuheap
        heap = gpuheap.heap()
        with contextlib.suppress(OSError):
            while True:
                last = os.dup(1)
        os.close(last)  # For the host driver's memory.
        heap.alloc(8)
    """
    words = "run", "-o", "job.gpuheap", write("job.py", program)
    assert gpuheap(*words, **limited(resource.RLIMIT_NOFILE, 64)).returncode == 0
    assert "stopped early: Too many open files" in gpuheap("report", "job.gpuheap").stdout


def test_recording_takes_no_temporary_space(on_small_disk, write):
    write("job.py", ALLOCATES)
    assert on_small_disk("64k", "TMPDIR=$PWD/small GPUHEAP run -o job.gpuheap job.py").stdout
    assert len(rows_of("job.gpuheap", "alloc")) == 200_000


def test_temporary_folder_may_have_a_long_path(gpuheap, write, tmp_path):
    (folder := tmp_path / ("long" * 50)).mkdir()
    program = write("job.py", "import gpuheap; gpuheap.malloc(1)")
    gpuheap("run", "-o", "job.gpuheap", program, env=os.environ | {"TMPDIR": str(folder)})
    assert len(rows_of("job.gpuheap", "alloc")) == 1


@pytest.mark.parametrize("size", ["4k", "512k"])
def test_report_names_a_full_disk(on_small_disk, write, size):
    write("job.py", ALLOCATES)
    result = on_small_disk(size, "GPUHEAP run -o small/job job.py && GPUHEAP report small/job")
    assert (result.returncode, result.stdout[:5]) == (0, "done\n")
    assert "The recording stopped early: No space left on device." in result.stdout
    assert "killed" not in result.stdout


def test_report_and_replay_name_a_limit_on_the_size_of_files(gpuheap, write):
    program = f"""
        import gpuheap, resource
        heap = gpuheap.heap()
        kept = heap.alloc(8)  # The host driver's memory is a file too.
        resource.setrlimit(resource.RLIMIT_FSIZE, ({64 * KiB}, {MiB}))
        with gpuheap.record("job.gpuheap"):
            for _ in range(200_000):
                heap.alloc(8)
    """
    assert gpuheap("run", write("job.py", program)).returncode == 0
    assert len(rows_of("job.gpuheap", "alloc")) > 100
    assert "stopped early: File too large" in gpuheap("report", "job.gpuheap").stdout
    assert "stopped early: File too large" in gpuheap("replay", "job.gpuheap").stderr


def test_job_goes_on_and_ends_when_its_writer_is_stopped(python, write):
    program = """
        import os, pathlib, signal, gpuheap
        with gpuheap.record("job.gpuheap"):
            [writer] = pathlib.Path().glob("gpuheap-recording-*/writer")
            os.kill(int(writer.readlink().name), signal.SIGSTOP)
            for _ in range(200_000):
                gpuheap.heap().alloc(8)
    """
    assert python(write("job.py", program), timeout=60).returncode == 0
    assert header_of("job.gpuheap")["stopped"] == "its writer was stopped"
    assert len(rows_of("job.gpuheap", "alloc")) > 100_000


@pytest.mark.parametrize("adopts_orphans", "01")
def test_loop_that_waits_for_all_children_ends(python, write, adopts_orphans):
    program = """
        import contextlib, ctypes, os, sys, gpuheap
        ctypes.CDLL(None).prctl(36, int(sys.argv[1]))  # PR_SET_CHILD_SUBREAPER
        with gpuheap.record("job.gpuheap"):
            if (child := os.fork()) == 0:
                os._exit(0)
            with contextlib.suppress(ChildProcessError):
                while True:
                    print(os.wait()[0] == child)
    """
    assert python(write("job.py", program), adopts_orphans, timeout=60).stdout == "True\n"


def test_writer_of_a_killed_record_finishes_the_trace(python, write):
    program = """
        import os, gpuheap
        with gpuheap.record("job.gpuheap"):
            gpuheap.malloc(5)
            os.kill(os.getpid(), 9)
    """
    python(write("job.py", program), timeout=60)  # The writer has standard error open.
    assert [row["nbytes"] for row in rows_of("job.gpuheap", "alloc")] == [5]
    assert header_of("job.gpuheap")["stopped"] is None


def test_child_that_outlives_the_recording_is_not_said_to_be_killed(python, write):
    program = """
        import os, gpuheap
        (started, has_started), (may_end, let_end) = os.pipe(), os.pipe()
        with gpuheap.record("job.gpuheap"):
            if os.fork() == 0:
                os.close(let_end)
                gpuheap.malloc(1)
                os.write(has_started, b".")
                os._exit(len(os.read(may_end, 1)))
            os.read(started, 1)
    """
    assert python(write("job.py", program)).stderr == ""
    [child] = Path().glob("job.pid*")
    assert header_of(child)["stopped"] == "the process outlived the recording"


def test_deep_recursion_defines_each_level_once(gpuheap, write):
    program = """
        import sys, gpuheap
        sys.setrecursionlimit(4000)
        def down(levels):
            kept = gpuheap.heap().alloc(8)
            if levels > 1:
                down(levels - 1)
        down(3000)
    """
    gpuheap("run", "-o", "job.gpuheap", write("job.py", program))
    frames = {row["stack"]: row for row in rows_of("job.gpuheap", "frame")}
    depths = {None: 0}
    for stack, row in frames.items():
        depths[stack] = depths[row.get("parent")] + 1
    allocations = rows_of("job.gpuheap", "alloc")
    assert [depths[row["stack"]] for row in allocations] == list(range(2, 3002))
    assert len(frames) < 3 * 3000 + 10
    report = json.loads(gpuheap("report", "--json", "-", "job.gpuheap").stdout)
    assert report["peak_live_bytes"] == 8 * 3000
