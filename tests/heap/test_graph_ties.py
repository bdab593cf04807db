"""Following a graph's life must not shorten a stream's queue, or end before its last launch."""

import subprocess
import sys

import pytest

from support.processes import TESTS, environment

WAYS = ["plain", "with_a_temporary", "second_of_one_graph", "cloned", "captured_twice", "updated"]
NESTED_WAYS = [
    "child",
    "grandchild",
    "added_to_an_embedded_graph",
    "in_a_clone",
    "copied_out_of_a_copy",
    "described",
    "moved",
    "in_place_of_a_child",
    "in_place_of_a_clones_child",
    "conditional_body",
    "child_of_an_executable",
    "described_for_an_executable",
]
INSTALL = """if True:
    import ctypes, gpuheap, runpy, sys
    ctypes.CDLL("libcuda.so.1")  # The hooks come late, as after the import of a library.
    gpuheap.install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0])
"""
LAUNCHERS = {"install": ["-c", INSTALL], "run": ["-m", "gpuheap", "run"]}


def assert_ends_well(launcher, way, driver, program="tied_graphs.py"):
    command = [sys.executable, *launcher, TESTS / "support" / program, way]
    done = subprocess.run(
        command, env=environment(**driver), capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "done\n", done.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
@pytest.mark.parametrize("way", [*WAYS, "green", "made_in_a_context_that_ends"])
def test_graph_lives_until_its_queued_replays_are_done(checked_cuda, launcher, way):
    assert_ends_well(launcher, way, checked_cuda)


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
@pytest.mark.parametrize("way", NESTED_WAYS)
def test_nested_graph_lives_until_its_queued_replays_are_done(checked_cuda, launcher, way):
    assert_ends_well(launcher, way, checked_cuda, "nested_graphs.py")


@pytest.mark.parametrize("way", ["unheard", "older_than_the_hooks"])
def test_graph_lives_until_its_replays_are_done_when_the_hooks_come_later(checked_cuda, way):
    assert_ends_well([], way, checked_cuda)


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
@pytest.mark.parametrize("call", ["allocate", "trim"])
def test_call_waits_for_the_memory_of_a_destroyed_graph(checked_cuda, launcher, call):
    assert_ends_well(launcher, call, checked_cuda)


def test_graph_lives_on_if_its_destruction_is_refused(simulator):
    assert_ends_well(LAUNCHERS["run"], "not_destroyed_by_a_host_function", simulator)


@pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
def test_graph_lives_until_the_context_of_its_replay_has_ended(simulator, launcher):
    assert_ends_well(launcher, "context ends", simulator)
