import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import gpuheap
from support.compilers import build_with_cmake
from support.processes import output_of

EXAMPLES = Path(__file__).parents[2] / "examples"

WATCHED = """
    import json, runpy, sys, gpuheap
    events = []
    with gpuheap.subscribe(events.append):
        runpy.run_path(sys.argv[1], run_name="__main__")
    print(json.dumps([[e.direction or e.kind, e.nbytes] for e in events if e.kind != "free"]))
"""


def run_watched(name, device):
    printed, events = output_of(WATCHED, EXAMPLES / name, GPUHEAP_DRIVER=device.name).splitlines()
    return printed, json.loads(events)


def test_vector_is_doubled_and_never_uploaded(device):
    printed, events = run_watched("double_vector.py", device)
    assert printed == f"501 integers, doubled: [0 2 4] ... [ 996  998 1000], sum {500 * 501}"
    assert events == [["alloc", 2004], ["to_host", 2004]]


def test_solver_allocates_once_and_fetches_an_occasional_residual(device):
    printed, events = run_watched("conjugate_gradient.py", device)
    turns, error = re.fullmatch(r"(\d+) turns, largest error (.*)", printed).groups()
    assert float(error) < 1e-6
    assert [kind for kind, _ in events[:2]] == ["alloc", "fill"]
    assert events[2:] == [["to_host", 8]] * (int(turns) // 25) + [["to_host", 8 * 128 * 128]]


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    build = tmp_path_factory.mktemp("c")
    build_with_cmake(EXAMPLES / "c", build)

    def run(**variables):
        environment = os.environ | variables
        return subprocess.run(build / "round_trip", env=environment, capture_output=True, text=True)

    return run


def test_c_program_links_through_the_cmake_package(device, round_trip):
    result = round_trip(GPUHEAP_DRIVER=device.name)
    assert (result.stdout, result.stderr) == ("....gpuheap...., after copying 22 bytes\n", "")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("GPUHEAP_LIMIT", "1.5 mib", "out of memory: .* under the 1.5 MiB limit"),
        ("GPUHEAP_LIMIT", "1MB", "under the 976.6 KiB limit"),
        ("GPUHEAP_LIMIT", "0.001%", "under the 838.9 KiB limit"),
        ("GPUHEAP_LIMIT", "8 gallons", "invalid argument: GPUHEAP_LIMIT: Unknown unit 'gallons'"),
        ("GPUHEAP_LIMIT", "-1", "Cannot read"),
        ("GPUHEAP_STITCH", "maybe", "Use 1 or 0, not 'maybe'"),
        ("GPUHEAP_DRIVER", "metal", "Unknown driver 'metal'"),
    ],
)
def test_c_program_heeds_the_environment(round_trip, variable, value, message):
    result = round_trip(**{"GPUHEAP_DRIVER": " Host"} | {variable: value})
    assert result.returncode == 1
    assert re.search(message, result.stderr), result.stderr


def test_header_is_strict_c99():
    flags = ["-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"]
    source = EXAMPLES / "c" / "round_trip.c"
    command = ["cc", *flags, "-fsyntax-only", "-I", gpuheap.get_include(), source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
