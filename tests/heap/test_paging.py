"""Who may use the heap's pages, and when it does without them, on the simulated driver."""

import json

import pytest

from support.processes import output_of, python

GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
ALL_PEERS = {"SIMULATED_PEERS": "3"}

PRELUDE = """
    import ctypes, json, os, gpuheap
    from gpuheap import _core
    from gpuheap._adapters import paging

    def devices_that(may, buffer):
        ask = getattr(ctypes.CDLL("libcuda.so.1"), may)
        ends = [ctypes.c_uint64(buffer.ptr + offset) for offset in (0, buffer.nbytes - 1)]
        return [device for device in range(3) if all(ask(device, end) for end in ends)]
"""


@pytest.fixture(scope="module")
def gpus(simulator):
    """Three devices, of which the first two are peers."""
    return simulator | {"SIMULATED_DEVICES": "3", "SIMULATED_PEERS": "2"}


@pytest.fixture(autouse=True)
def no_choice_for_nccl(monkeypatch, tmp_path):
    monkeypatch.delenv(GRAPH_REGISTER, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))


def test_peers_that_never_allocated_may_use_a_block_and_get_no_context(gpus):
    program = """
    paging.expect_peers()
    assert _core.started_gpu_count() == 0
    block = gpuheap.heap(0).alloc("8MiB")
    print(devices_that("simulatedMayUse", block), _core.gpus_in_use())
    """
    assert output_of(PRELUDE + program, **gpus | ALL_PEERS) == "[0, 1, 2] [0]"


def test_pages_are_opened_to_peers_only_once_a_library_needs_that(gpus):
    program = """
    heap = gpuheap.heap(1)
    earlier = heap.alloc("8MiB")
    alone = devices_that("simulatedMayUse", earlier)
    paging.expect_peers()
    later = [heap.alloc("8MiB") for _ in range(4)][1::2]
    blocks = earlier, later[1], heap.alloc("16MiB"), gpuheap.heap(2).alloc("8MiB")
    assert heap.stats().stitched_allocations == 1
    print(json.dumps([alone, *(devices_that("simulatedMayUse", block) for block in blocks)]))
    """
    users = json.loads(output_of(PRELUDE + program, **gpus | ALL_PEERS))
    assert users == [[1], *[[0, 1, 2]] * 4]


def test_plain_copy_works_between_devices_that_cannot_reach_each_other(gpus):
    program = """
    paging.expect_peers()
    blocks = (gpuheap.heap(owner).alloc("8MiB") for owner in range(3))
    print([devices_that("simulatedMayCopy", block) for block in blocks])
    """
    result = python(PRELUDE + program, **gpus)
    assert json.loads(result.stdout) == [[0, 1, 2]] * 3
    assert result.stderr.count("as with --no-stitch. Device 0 cannot reach device 2") == 1


def test_library_that_comes_too_late_for_plain_segments_is_refused(gpus):
    program = """
    block = gpuheap.heap(0).alloc("8MiB")
    try:
        paging.expect_peers()
    except gpuheap.Error as error:
        print(devices_that("simulatedMayUse", block), error)
    """
    said = output_of(PRELUDE + program, **gpus)
    assert said.startswith("[0, 1] Device 0 cannot reach device 2")
    assert "Use --no-stitch" in said


@pytest.mark.parametrize(
    ("arguments", "expected"), [("", "0"), ("stitch=False", ""), ("driver='host'", "")]
)
def test_children_inherit_that_nccl_registers_no_pages(gpus, arguments, expected):
    program = f"""
        import os, gpuheap
        gpuheap.install({arguments})
        os.system("printenv {GRAPH_REGISTER}")
    """
    assert output_of(program, **gpus) == expected


@pytest.mark.parametrize("variable", [GRAPH_REGISTER, HOOK])
@pytest.mark.parametrize("installs_first", [False, True])
def test_user_who_wants_registration_gets_it_on_plain_segments(gpus, variable, installs_first):
    steps = [f"os.environ[{variable!r}] = '1'", "gpuheap.install()"]
    program = f"""
    {"; ".join(reversed(steps) if installs_first else steps)}
    print(gpuheap.heap().stitching, os.environ[{variable!r}])
    """
    result = python(PRELUDE + program, **gpus)
    assert result.stdout == "False 1\n"
    assert f"as with --no-stitch. {variable} lets NCCL" in result.stderr


@pytest.mark.parametrize(("value", "stitching"), [("0", True), ("1", False)])
def test_choice_in_nccls_own_file_is_not_overridden(gpus, tmp_path, value, stitching):
    (tmp_path / "nccl.conf").write_text(f"# Tuned\n{GRAPH_REGISTER}={value}\n")
    program = f"""
    gpuheap.install()
    print(gpuheap.heap().stitching, os.getenv({GRAPH_REGISTER!r}))
    """
    assert python(PRELUDE + program, **gpus).stdout == f"{stitching} {value}\n"
