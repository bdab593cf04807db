import json
from types import SimpleNamespace

import pytest

from gpuheap._base import drivers
from gpuheap.cli.commands import doctor

pytestmark = pytest.mark.usefixtures("clean_slate")


def test_machine_without_a_gpu_is_healthy_and_told_what_to_do(gpuheap, no_gpu):
    result = gpuheap("doctor", "--json", "-")
    report = json.loads(result.stdout)
    by_name = {check["name"]: check for check in report["checks"]}
    assert (result.returncode, report["driver"]) == (0, "host")
    assert report["peak_held_bytes"] >= report["peak_live_bytes"] > 0
    assert "nvidia-smi" in by_name["CUDA"]["message"]
    assert by_name["Heap"]["message"] == "Allocates, stitches and validates on host."
    assert by_name["Checker"]["status"] == "ok"
    assert all(check["message"] in result.stderr for check in report["checks"])


def test_variables_are_shown_and_obeyed(gpuheap, no_gpu, monkeypatch):
    monkeypatch.setenv("GPUHEAP_STITCH", "0")
    result = gpuheap("doctor")
    assert result.returncode == 0
    assert "GPUHEAP_STITCH=0" in result.stdout
    assert "in plain segments" in result.stdout


def test_cuda_is_refused_where_there_is_none(refused, no_gpu):
    assert "cuda" in refused("doctor", "--driver", "cuda").lower()


def test_checker_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(doctor, "_DOWNLOAD_OF_NOTHING", "import signal; signal.pause()")
    monkeypatch.setattr(doctor, "_CHECKER_SECONDS", 2)
    assert doctor.check_checker("host")[1:] == ("problem", "It did not end in 2 seconds.")


@pytest.mark.parametrize("use", ["block.fill(0)", "ctypes.memset(block.ptr, 0, 2)"])
def test_checker_that_misses_the_planted_error_is_a_problem(monkeypatch, use):
    program = f"import ctypes, gpuheap; block = gpuheap.heap().alloc(1); {use}"
    monkeypatch.setattr(doctor, "_DOWNLOAD_OF_NOTHING", program)
    _, status, message = doctor.check_checker("host")
    assert status == "problem"
    assert message.startswith("It missed a planted error.")


def test_gpu_without_virtual_memory_gets_advice(monkeypatch):
    device = SimpleNamespace(device=0, device_name="", total_bytes=0, free_bytes=int)
    device.virtual_memory = False
    monkeypatch.setattr(drivers, "cuda_problem", lambda: None)
    monkeypatch.setattr(drivers, "cuda_version", lambda: (12, 4))
    monkeypatch.setattr(drivers, "devices", lambda driver: [device])
    (problem,) = [check for check in doctor.check_cuda() if check.status == "problem"]
    assert "plain segments" in problem.message
