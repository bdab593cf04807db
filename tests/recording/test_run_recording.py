import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pyarrow
import pytest

from support import MiB
from support.compilers import build_with_cmake
from support.processes import eventually
from support.recordings import header_of, peak_of, rows_of, stacks_of


def allocations_so_far(path):
    with suppress(OSError, pyarrow.ArrowException):
        return [row["nbytes"] for row in rows_of(path, "alloc")]
    return []


def test_trace_ends_before_exit_frees_anything_and_replays_to_the_same_peak(gpuheap, write):
    program = """
        import gpuheap
        heap = gpuheap.heap()
        kept = [heap.alloc(n << 20, heap.stream()) for n in (1, 2, 3)]
        del kept[1]
    """
    result = gpuheap("run", "-o", "job.gpuheap", "--json", "-", write("job.py", program), "x y")
    summary = json.loads(result.stdout)
    assert summary["traces"] == [str(Path("job.gpuheap").absolute())]
    assert "gpuheap report job.gpuheap" in result.stderr
    assert peak_of("job.gpuheap") == summary["peak_live_bytes"] == 6 * MiB
    assert [row["op"] for row in rows_of("job.gpuheap", "free", "end")] == ["free", "end"]
    assert header_of("job.gpuheap")["command"][-2:] == ["job.py", "x y"]
    replayed = json.loads(gpuheap("replay", "--json", "-", "job.gpuheap").stdout)
    assert (replayed["allocations"], replayed["peak_live_bytes"]) == (3, 6 * MiB)

    Path("cut.gpuheap").write_bytes(Path("job.gpuheap").read_bytes()[:-100])
    cut = gpuheap("replay", "cut.gpuheap")
    assert (cut.returncode, "cut short" in cut.stderr) == (0, True)


@pytest.mark.parametrize("victim", ["the job", "everything"])
def test_killed_jobs_trace_has_all_that_it_did(start, write, victim):
    program = """
        import os, sys, gpuheap
        kept = [gpuheap.malloc(1)]
        sys.stdin.readline()
        kept.append(gpuheap.malloc(2))
        print(os.getpid(), flush=True)
        sys.stdin.readline()
    """
    job = start("run", "-o", "job.gpuheap", write("job.py", program))
    eventually(lambda: allocations_so_far("job.gpuheap") == [1])  # While it still runs.
    print(file=job.stdin, flush=True)
    pid = int(job.stdout.readline())
    os.kill(pid, signal.SIGKILL) if victim == "the job" else os.killpg(job.pid, signal.SIGKILL)
    job.communicate()  # The writer is the last to have standard error open.
    assert allocations_so_far("job.gpuheap") == [1, 2]
    assert rows_of("job.gpuheap", "end") == []
    assert list(Path().glob("gpuheap-recording-*")) == []


def test_job_goes_on_when_its_writer_is_killed(gpuheap, write):
    program = """
        import os, signal, gpuheap
        from pathlib import Path
        run = os.getppid()
        gpuheap.malloc(1)
        while os.path.getsize("job.gpuheap") == 0:  # Until the writer is at work.
            os.sched_yield()
        for child in map(int, Path(f"/proc/{run}/task/{run}/children").read_text().split()):
            if child != os.getpid():
                os.kill(child, signal.SIGKILL)
        for _ in range(200_000):
            gpuheap.heap().alloc(8)
        print("done")
    """
    result = gpuheap("run", "-o", "job.gpuheap", write("job.py", program))
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "its writer is gone" in result.stderr
    assert "the trace may be incomplete" in result.stderr


def test_each_child_that_allocates_writes_a_trace_of_its_own(gpuheap, write):
    program = """
        import os, subprocess, sys, gpuheap
        def child(code, **variables):
            subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
        kept = gpuheap.malloc(1)
        child("import gpuheap; gpuheap.malloc(2)", RANK="3")
        child("pass", RANK="4")
        if (forked := os.fork()) == 0:
            gpuheap.malloc(3)
            os._exit(0)
        os.wait()
        print(forked)
    """
    forked = int(gpuheap("run", "-o", "job.gpuheap", write("job.py", program)).stdout)
    assert {path.name: peak_of(path) for path in Path().glob("*.gpuheap")} == {
        "job.gpuheap": 1,
        "job.rank3.gpuheap": 2,
        f"job.pid{forked}.gpuheap": 3,
    }
    assert header_of("job.rank3.gpuheap")["rank"] == 3


def test_one_run_a_rank_may_share_a_path(gpuheap, write):
    write("job.py", "import gpuheap, os; gpuheap.malloc(1 + int(os.environ['RANK']))")
    for rank in "01":
        gpuheap("run", "-o", "job.gpuheap", "job.py", env=os.environ | {"RANK": rank})
    peaks = {path.name: peak_of(path) for path in Path().glob("*.gpuheap")}
    assert peaks == {"job.gpuheap": 1, "job.rank1.gpuheap": 2}


def test_trace_ends_before_finalizers_run_and_when_a_forked_worker_returns(gpuheap, write):
    program = """
        import multiprocessing, weakref, gpuheap
        weakref.finalize(gpuheap, gpuheap.free, gpuheap.malloc(1))  # As Numba frees its arrays.
        worker = multiprocessing.get_context("fork").Process(target=gpuheap.malloc, args=[2])
        worker.start()
        worker.join()
    """
    gpuheap("run", "-o", "job.gpuheap", write("job.py", program))
    traces = Path().glob("*.gpuheap")
    ops = [[row["op"] for row in rows_of(path, "alloc", "free", "end")] for path in traces]
    assert ops == [["alloc", "end"]] * 2


def test_writer_starts_whatever_the_job_has_done_to_its_search_path(python, write):
    program = """
        import pathlib, sys, gpuheap, json, shutil, subprocess, tempfile
        sys.path[:0] = ["elsewhere", pathlib.Path("too")]
        with gpuheap.record("job.gpuheap"):
            gpuheap.malloc(5)
    """
    write("socket.py", "raise ImportError('a module of the job')")
    assert python(write("job.py", program)).stderr == ""
    assert peak_of("job.gpuheap") == 5


def test_numpy_running_out_is_explained(gpuheap, write):
    program = write("job.py", "import numpy; kept = numpy.ones(5 << 20); numpy.ones(5 << 20)")
    result = gpuheap("run", "--numpy", "--limit", "64MiB", "-o", "job.gpuheap", program)
    assert "40.0 MiB  live, numpy" in result.stderr
    assert [row["nbytes"] for row in rows_of("job.gpuheap", "out_of_memory")] == [40 * MiB]


def test_program_that_allocates_nothing_leaves_an_empty_trace(gpuheap, write):
    gpuheap("run", "-o", "job.gpuheap", write("job.py", "import gpuheap; gpuheap.malloc(1)"))
    assert gpuheap("run", "-o", "job.gpuheap", write("job.py", "pass")).returncode == 0
    assert [row["op"] for row in rows_of("job.gpuheap")] == ["end"]


def test_c_program_is_recorded_to_its_end(gpuheap, tmp_path):
    build_with_cmake(Path(__file__).parents[2] / "examples" / "c", tmp_path / "build")
    assert gpuheap("run", "-o", "c.gpuheap", "--", "build/round_trip").returncode == 0
    ops = [row["op"] for row in rows_of("c.gpuheap") if row["op"] not in ("heap", "held", "frame")]
    assert ops == ["alloc", "fill", "upload", "download", "free", "end"]


def test_threads_without_python_get_a_stack_that_a_user_recognises(gpuheap, write):
    program = """
        import ctypes, gpuheap
        from pathlib import Path
        library = ctypes.CDLL(str(Path(gpuheap.get_cmake_dir()).with_name("libgpuheap.so")))
        libc = ctypes.CDLL(None)

        def _engine_run_backward(name):
            # A thread inherits its maker's name, and this one calls gpuheap with no Python at all.
            libc.prctl(15, name)
            ctypes.CDLL("./helper.so").in_a_thread(library.gpuheapAlloc)

        gpuheap.malloc(1)
        _engine_run_backward(b"pt_autograd_0")
        _engine_run_backward(b"loader")
    """
    helper = """
        #include <pthread.h>
        #include <stddef.h>
        static void* allocate(void* call) { void* p; ((int (*)(void**, size_t))call)(&p, 8); return p; }
        void in_a_thread(void* call) { pthread_t t; pthread_create(&t, 0, allocate, call); pthread_join(t, 0); }
    """  # noqa: E501
    assert os.system(f"cc -shared -fPIC -o helper.so {write('helper.c', helper)}") == 0
    gpuheap("run", "-o", "job.gpuheap", write("job.py", program))
    stacks = stacks_of("job.gpuheap")
    _, backward, loader = (stacks[row["stack"]] for row in rows_of("job.gpuheap", "alloc"))
    assert [frame["name"] for frame in backward] == [
        "<module>",
        "_engine_run_backward",
        "backward pass",
    ]
    assert backward[0]["source"] == '_engine_run_backward(b"pt_autograd_0")'
    assert [(frame["file"], frame["name"]) for frame in loader] == [("<native thread>", "loader")]


def test_out_of_memory_outlives_a_process_that_is_killed_for_it(gpuheap, write):
    program = """
        import os, gpuheap
        kept = gpuheap.heap().alloc("40MiB")
        try:
            gpuheap.heap().alloc("40MiB")
        except MemoryError:
            os.kill(os.getpid(), 9)
    """
    result = gpuheap("run", "--limit", "64MiB", "-o", "job.gpuheap", write("job.py", program))
    [row] = rows_of("job.gpuheap", "out_of_memory")
    assert (row["nbytes"], row["site"][-8:]) == (40 * MiB, "job.py:4")
    for text in row["name"], result.stderr:
        assert "40.0 MiB  live, gpuheap" in text
        assert "job.py:2 (40.0 MiB in 1 block)" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "no/folder"], "No such file"),
        (["-o", "job.py"], "would overwrite"),
        (["-o", "t", "--max-trace-size", "1"], "at least"),
        (["--max-trace-size", "1GiB"], "needs -o"),
        (["--observe", "--limit", "1GiB"], "--limit"),
    ],
)
def test_wrong_options_are_refused_before_the_job_runs(refused, write, options, cause):
    assert cause in refused("run", *options, write("job.py", "print('ran')"))
    assert Path("job.py").read_text() == "print('ran')"
