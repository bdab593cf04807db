"""What a recording names in a program that has no Python."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.native_programs import build, marked, place
from support.recordings import rows_of, stacks_of

LEAKING_LOOP = """
    static void* lose(void) {
      void* block;
      gpuheapAlloc(&block, 16 * MiB);  // lost
      return block;
    }
    int main(void) {
      for (int turn = 0; turn < 12; ++turn) {
        void* scratch;
        gpuheapAlloc(&scratch, MiB);
        lose();  // called
        gpuheapFree(scratch);
      }
    }
"""


@pytest.fixture
def record(gpuheap):
    def record(*command, **options):
        result = gpuheap("run", "-o", "job.gpuheap", "--", *command, **options)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return record


@pytest.fixture
def findings(gpuheap):
    def findings(kind):
        report = json.loads(gpuheap("report", "--json", "-", "job.gpuheap").stdout)
        return [finding for finding in report["findings"] if finding["kind"] == kind]

    return findings


def sites():
    return [row.get("site") for row in rows_of("job.gpuheap", "alloc")]


@pytest.mark.parametrize("flags", ["-O0", "-O2 -no-pie", "-O3 -funroll-all-loops"])
def test_growth_and_leak_name_the_line_without_the_binary(record, findings, flags):
    program = build("job.c", LEAKING_LOOP, "-g", *flags.split())
    assert "binutils" not in record(program)
    Path(program).unlink()
    (growth,), (leak,) = findings("growth"), findings("leak")
    assert (growth["allocated_at"], growth["nbytes"]) == (marked("job.c", "lost"), 16 << 20)
    assert (leak["allocated_at"], leak["nbytes"]) == (marked("job.c", "lost"), 12 * 16 << 20)
    stack = stacks_of("job.gpuheap")[rows_of("job.gpuheap", "alloc")[1]["stack"]]
    assert [(frame["name"], frame["source"]) for frame in stack if "library" not in frame] == [
        ("main", "lose();  // called"),
        ("lose", "gpuheapAlloc(&block, 16 * MiB);  // lost"),
    ]


def test_loop_that_only_allocates_grows(record, findings):
    text = "int main() { void* p; for (int i = 0; i < 9; ++i) gpuheapAlloc(&p, 16 * MiB); }"
    record(build("job.c", text, "-g"))
    assert [finding["nbytes"] for finding in findings("growth")] == [16 << 20]


def test_program_without_lines_is_named_by_its_function(gpuheap, record, findings):
    record(build("job.cpp", LEAKING_LOOP))
    (growth,) = findings("growth")
    assert growth["allocated_at"] == {
        "file": f"{Path.cwd()}/a.out",
        "line": 0,
        "function": "lose()",
    }
    assert "growth at lose() in a.out" in gpuheap("report", "job.gpuheap").stdout


def test_function_that_lost_its_symbol_does_not_get_its_neighbours(record):
    library = """
        void neighbour(void) {}
        static void hidden(void** block) { gpuheapAlloc(block, 8); }
        void entry(void) { void* block; hidden(&block); }
    """
    build("own.c", library, "-shared", "-fPIC", "-s", output="libown.so")
    said = record(build("job.c", "void entry(void); int main() { entry(); }", "./libown.so"))
    assert sites() == [f"entry in {Path.cwd()}/libown.so"]
    assert "libown.so have no name. Build it with -g" in said


@pytest.mark.parametrize("flags", ["-g -O0", "-g -O2", "-O0"])
def test_headers_of_libraries_and_a_static_runtime_are_passed_over(record, write, flags):
    runtime = """
        __attribute__((noinline)) static int __cudart512(void** p) { return !gpuheapAlloc(p, 8); }
        int cudaMalloc(void** p) { return !__cudart512(p); }
        __attribute__((noinline)) static int any_name(void** p) { return !cudaMalloc(p); }
        int cublasCreate_v2(void** p) { return !any_name(p); }
    """
    header = """
        namespace thrust {
        struct device_vector { void* p; device_vector() { cudaMalloc(&p); } };
        }
    """
    program = """
        #include <vector>
        extern "C" int cudaMalloc(void**), cublasCreate_v2(void**);
        #include "thrust/device_vector.h"
        int main() {
          std::vector<thrust::device_vector> vectors(1);  // vector
          cublasCreate_v2(&vectors[0].p);  // handle
        }
    """
    write("thrust/device_vector.h", header)
    build("runtime.c", runtime, "-c", output="runtime.o")
    record(build("job.cpp", program, "runtime.o", *flags.split()))
    lines = [place("job.cpp", "vector"), place("job.cpp", "handle")]
    assert sites() == (lines if "-g" in flags else [f"main in {Path.cwd()}/a.out"] * 2)


def test_libraries_that_take_turns_at_one_address_keep_their_own_lines(record):
    text = "void run(void) { void* block; gpuheapAlloc(&block, 8); }  // allocated"
    for name in "ab":
        build(f"{name}.c", text, "-g", "-shared", "-fPIC", output=f"{name}.so")
    program = """
        #include <dlfcn.h>
        #include <unistd.h>
        int main(int count, char** names) {
          gpuheapFree(0);
          for (int at = 1; at < count; ++at) {
            void* library = dlopen(names[at], RTLD_NOW);
            if (chdir("elsewhere")) return 1;
            ((void (*)(void))dlsym(library, "run"))();
            if (chdir("..") || dlclose(library)) return 1;
          }
        }
    """
    Path("elsewhere").mkdir()
    record(build("job.c", program, "-ldl"), "./a.so", "./b.so", "./a.so", "./b.so")
    assert sites() == [place("a.c", "allocated"), place("b.c", "allocated")] * 2


def test_threads_and_forked_children_have_their_lines(record):
    program = """
        #include <sys/wait.h>
        #include <unistd.h>
        #include <thread>
        int main() {
          void* block;
          std::thread([&] {
            if (gpuheapAlloc(&block, 8)) _exit(1);  // thread
          }).join();
          if (fork() == 0) gpuheapAlloc(&block, 8);  // child
          wait(nullptr);
        }
    """
    record(build("job.cpp", program, "-g", "-O2", "-pthread"))
    assert sites() == [place("job.cpp", "thread")]
    (child,) = Path().glob("job.pid*.gpuheap")
    assert [row["site"] for row in rows_of(child, "alloc")] == [place("job.cpp", "child")]


def test_trace_ends_after_the_destructors_of_a_program_that_loads_gpuheap_late(record):
    library = """
        void take(void** block) { gpuheapAlloc(block, 8); }
        void give(void** block) { gpuheapFree(*block); }
    """
    program = """
        #include <dlfcn.h>
        struct Holder {
          void call(const char* name) { ((void (*)(void**))dlsym(library, name))(&block); }
          ~Holder() { call("give"); }
          void *library, *block;
        } holder;
        int main() { holder.library = dlopen("./late.so", RTLD_NOW); holder.call("take"); }
    """
    build("late.c", library, "-shared", "-fPIC", output="late.so")
    record(build("job.cpp", program, "-ldl", "-Wl,--as-needed"))
    ops = [row["op"] for row in rows_of("job.gpuheap", "alloc", "free", "end")]
    assert ops == ["alloc", "free", "end"]


def test_extension_in_a_python_job_gets_the_python_line(record, write):
    text = "void run(void) { void* block; gpuheapAlloc(&block, 8); }"
    build("extension.c", text, "-g", "-shared", "-fPIC", output="extension.so")
    write("job.py", "import ctypes\nctypes.CDLL('./extension.so').run()")
    record(sys.executable, "job.py")
    assert sites() == [f"{Path.cwd()}/job.py:2"]


def test_missing_tool_is_named_once_and_the_functions_remain(record):
    program = build("job.c", LEAKING_LOOP, "-g")
    Path("tools").mkdir()
    Path("tools/nm").symlink_to(shutil.which("nm"))
    said = record(program, env=os.environ | {"PATH": f"{Path.cwd()}/tools"})
    assert said.count("needs `addr2line`, which cannot be run") == 1
    assert sites()[1] == f"lose in {Path.cwd()}/a.out"
