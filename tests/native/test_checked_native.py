"""What the checker finds in a program with no Python in it, and in JAX, through the shim."""

import functools
import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest

from support import cupti_headers
from support.checking import check, check_source, lines_of
from support.native_programs import build, marked
from support.processes import environment
from support.shim_runs import TWO_PEERS, run_plain, values
from support.warm_start import run_warm

PLANTED = Path(__file__).with_name("planted.cu")

# The program, its option, the kind of its one finding, and the function that has the marked lines.
ERRORS = [
    ("overrun", "", "out-of-bounds", None),
    ("overrun", "--precise", "out-of-bounds", None),
    ("overrun_of_a_block_that_is_never_freed", "", "out-of-bounds", None),
    ("read_past_the_end", "--guard", "out-of-bounds", None),
    ("read_before_the_start", "--guard-before", "out-of-bounds", None),
    ("use_after_free", "", "use-after-free", None),
    ("double_free", "", "double-free", None),
    ("download_of_nothing", "", "uninitialized", None),
    ("block_lost_in_each_turn", "", "leak", None),
    ("blocks_lost_in_a_loop_that_starts_slowly", "", "leak", None),
    ("blocks_lost_before_a_reset", "", "leak", "block_lost_in_each_turn"),
    ("overrun_before_a_reset", "", "out-of-bounds", "overrun_of_a_block_that_is_never_freed"),
    ("overrun_after_a_reset", "", "out-of-bounds", "overrun"),
    ("overrun_after_a_reset", "--precise", "out-of-bounds", "overrun"),
    ("free_under_another_stream", "", "stream-race", None),
    ("free_on_a_stream_that_has_not_waited", "", "stream-race", None),
    ("free_after_a_callback", "", "stream-race", None),
]
CORRECT = [
    "buffers_that_are_left_to_the_exit",
    "buffers_that_only_a_table_names",
    "buffers_that_a_table_names_after_other_fields",
    "stock_of_buffers_of_which_one_is_needed",
    "results_that_static_objects_free",
]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives the program for a GPU, or for the simulated driver that is named."""

    @functools.cache
    def built(simulated_driver=None):
        program = tmp_path_factory.mktemp("planted") / "planted"
        command = ["nvcc", "-arch=native", PLANTED, "-ldl"]
        if simulated_driver:
            headers = cupti_headers.wheel_file("cupti.h").parent
            command = ["c++", f"-I{headers}", "-xc++", PLANTED, "-xnone", simulated_driver]
        subprocess.run([*command, "-g", "-std=c++17", "-o", program], check=True)
        return program

    return built


@pytest.fixture
def program(built, checked_cuda):
    return built(checked_cuda.get("GPUHEAP_CUPTI"))


@pytest.fixture
def run(program, checked_cuda):
    def run(name, twin, option="", **variables):
        return check(*option.split(), "--", program, name, twin, **checked_cuda | variables)

    return run


def assert_clean(checked):
    outcome = checked.returncode, checked.findings, checked.result["complete"]
    assert outcome == (0, [], True), checked.stderr


def marked_lines(function):
    lines, inside = {}, False
    for number, line in enumerate(PLANTED.read_text().splitlines(), 1):
        if line.startswith("void "):
            inside = line.startswith(f"void {function}(")
        if inside and (mark := re.search(r"// (allocated|freed)$", line)):
            lines[mark[1]] = [(PLANTED, number)]
    assert lines
    return lines


@pytest.mark.parametrize(
    ("name", "option", "kind", "marked_in"), ERRORS, ids=[a + b for a, b, *_ in ERRORS]
)
def test_error_is_found_with_its_lines_and_its_twin_is_clean(run, name, option, kind, marked_in):
    assert_clean(run(name, "right", option))
    wrong = run(name, "wrong", option)
    assert (wrong.returncode, wrong.kinds) == (1, [kind]), wrong.stderr
    marked = marked_lines(marked_in or name)
    assert {role: lines_of(wrong.findings[0]).get(role) for role in marked} == marked


@pytest.mark.parametrize("name", CORRECT)
def test_blocks_that_are_still_wanted_are_no_leak(run, name):
    assert_clean(run(name, "right"))


@pytest.mark.parametrize(
    "case",
    [
        "blocks_behind_handles",
        "graph_on_two_streams",
        "blocking_calls_on_host_memory",
        "pool_blocks_that_outlast_a_reset",
        "copies_between_devices",
        "free_of_another_devices_block_beside_a_capture",
        "copy_on_another_devices_stream",
        "wait_for_another_devices_context",
    ],
)
def test_correct_program_on_the_drivers_calls_has_no_error(simulator, driver_cases, case):
    checked = check("--", driver_cases, case, **simulator, **TWO_PEERS)
    assert checked.returncode == 0, checked.stderr
    assert {each["severity"] for each in checked.findings} <= {"advice"}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("two_graphs_on_two_streams", "stream-race"),
        ("thread_that_leaves_its_work_behind", "stream-race"),
        ("pool_blocks_lost_before_a_reset", "leak"),
    ],
)
def test_wrong_program_on_the_drivers_calls_is_found(simulator, driver_cases, case, kind):
    checked = check("--", driver_cases, case, **simulator)
    assert (checked.returncode, checked.kinds) == (1, [kind]), checked.stderr


@pytest.mark.parametrize(
    "case", ["stream_made_beside_a_full_queue", "uploads_of_a_cancelled_thread"]
)
def test_threads_go_on_as_they_do_without_the_checker(simulator, driver_cases, case):
    checked = check("--", driver_cases, case, **simulator)
    assert (checked.returncode, values(checked.stdout)) == (0, [1]), checked.stderr


def test_checker_stops_rather_than_hold_up_the_thread_that_a_stream_waits_for(
    simulator, driver_cases
):
    command = driver_cases, "memory_used_beside_a_full_queue"
    checked = check("--limit", "64MiB", "--", *command, **simulator)
    assert values(checked.stdout) == values(run_plain(simulator, *command)) == [1, 1, 1]
    assert (checked.kinds, checked.result["complete"]) == ([], False)
    assert "stood at a stream that did not move" in checked.stderr


def test_threads_that_have_ended_leave_no_stream_in_the_checker(simulator, driver_cases):
    command = driver_cases, "threads_with_streams_of_their_own"
    checked = check("--", *command, **simulator)
    assert (checked.returncode, checked.result["complete"]) == (0, True), checked.stderr
    [ours], [theirs] = values(checked.stdout), values(run_plain(simulator, *command))
    assert ours < theirs + 64


def test_blocks_that_a_failure_left_behind_are_only_a_warning(run):
    checked = run("failure_while_setting_up", "wrong")
    found = [(each["kind"], each["severity"]) for each in checked.findings]
    assert (checked.returncode, found) == (3, [("leak", "warning")]), checked.stderr


def test_unwatched_run_tests_red_zones_and_says_what_it_missed(run):
    without = {"GPUHEAP_CUPTI": "no-such-cupti.so"}
    assert run("overrun", "wrong", **without).kinds == ["out-of-bounds"]
    right = run("buffers_that_are_left_to_the_exit", "right", **without)
    assert (right.returncode, right.kinds, right.result["complete"]) == (0, [], False)
    assert "Launches could not be watched" in right.stderr


@pytest.mark.parametrize(
    ("options", "status"), [([], 0), (["--no-reuse"], 9), (["--unpooled"], 9)], ids=str
)
def test_freed_block_goes_back_to_the_driver_on_request(built, simulator, options, status):
    command = ["run", *options, "--", built(simulator["GPUHEAP_CUPTI"]), "use_after_free", "wrong"]
    ran = run_warm(command, environment(**simulator))
    assert ran.returncode == status, ran.stderr


@pytest.mark.usefixtures("clean_slate")
def test_program_on_gpuheaps_own_calls_is_checked_on_the_host_too():
    source = """
        int main(int count, char** words) {
          void* values;
          gpuheapAlloc(&values, 100);  // allocated
          ((char*)values)[98 + count] = 1;
        }
    """
    program = build("job.c", source, "-g")
    assert_clean(check("--", program))
    wrong = check("--", program, "further")
    assert (wrong.returncode, wrong.kinds) == (1, ["out-of-bounds"])
    assert wrong.findings[0]["allocated_at"] == marked("job.c", "allocated")


def library_in_wheel(name):
    files = importlib.metadata.files(f"nvidia-{name}")
    return next(str(file.locate()) for file in files if file.name.startswith(f"lib{name}.so"))


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["", "--guard"])
@pytest.mark.parametrize("name", ["temporaries_of_thrust", "memory_that_libraries_keep"])
def test_what_libraries_allocate_for_themselves_gets_no_finding(built, name, option):
    libraries = {name.upper(): library_in_wheel(name) for name in ("cublas", "cufft")}
    assert_clean(check(*option.split(), "--", built(), name, "right", **libraries))


@pytest.mark.gpu
def test_jax_gets_no_finding():
    program = """
        import jax, numpy
        random = numpy.random.default_rng(0)
        step = jax.jit(lambda weights, batch: weights - jax.numpy.tanh(batch @ weights) / 100)
        weights = jax.device_put(random.random((256, 256), "f"))
        for _ in range(20):
            jax.device_put(random.random(1 << 20, "f")).block_until_ready()
            weights = step(weights, random.random((256, 256), "f"))
            assert numpy.isfinite(numpy.asarray(weights * 2)).all()
    """
    checked = check_source(program, GPUHEAP_DRIVER="cuda")
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr
    assert "unused" not in [finding["kind"] for finding in checked.findings]
    assert checked.result["checked_blocks"] >= 60
