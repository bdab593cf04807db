"""`gpuheap doctor`: what works on this machine, and what to do about the rest."""

import importlib
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from subprocess import PIPE
from typing import Literal, NamedTuple

import typer

import gpuheap
from gpuheap import _adapters, _core
from gpuheap._base import drivers
from gpuheap._base.sizes import format_size
from gpuheap._launching import shim
from gpuheap._launching.driver_choice import choose_driver, requested_driver
from gpuheap._outputs import Outputs
from gpuheap.cli.options import DriverOption, JsonOption
from gpuheap.cli.output import Output, Status, Usage

_SELF_TEST_BLOCK = 32 << 20
_DOWNLOAD_OF_NOTHING = "import gpuheap; gpuheap.heap().alloc(4096).download()"
_CHECKER_SECONDS = 60


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "problem"]
    message: str


def doctor(driver: DriverOption = None, json: JsonOption = None) -> None:
    """Say what works here, and what to do about the rest.

    Having no GPU or no PyTorch is no failure. Exits with 3 if the heap's self-test fails.
    """
    # Imported here so that the other commands do not load the bridge's machinery.
    from gpuheap._adapters.torch import diagnose

    choice = choose_driver(requested_driver(driver))
    output = Output(json, Outputs())
    choice.announce()
    done: list[Check] = []

    # Each is shown as it ends, since building the PyTorch bridge takes a while.
    def show(*results: Check) -> None:
        for check in results:
            first, *rest = check.message.split("\n")
            output.show(f"{check.status:<8} {check.name:<12} {first}")
            for line in rest:
                output.show(f"{'':<21} {line}")
            done.append(check)

    show(check_python(), check_environment())
    show(*check_cuda())
    self_test, usage = check_heap(choice.name)
    show(self_test)
    if choice.name == "cuda":
        show(check_shim())
    show(check_checker(choice.name))
    show(Check("PyTorch", *diagnose()))
    show(*check_other_libraries())

    output.write_json(choice.name, usage, checks=[check._asdict() for check in done])
    if self_test.status == "problem":
        raise typer.Exit(Status.HEAP_FAILED)


def check_python() -> Check:
    python = f"Python {platform.python_version()} ({sys.executable})"
    system = f"{platform.system()} {platform.machine()}"
    return Check("Python", "ok", f"gpuheap {gpuheap.__version__} on {python}, {system}")


def check_environment() -> Check:
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith("GPUHEAP_")
        or name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF")
    ]
    if variables:
        return Check("Environment", "note", ", ".join(variables))
    return Check("Environment", "ok", "No variable changes the defaults.")


def check_cuda() -> Iterator[Check]:
    if problem := drivers.cuda_problem():
        yield Check(
            "CUDA",
            "note",
            f"{problem.rstrip('.')}. The host driver works without it. To use a GPU, see that "
            "nvidia-smi lists one (in Docker, pass --gpus).",
        )
        return
    version = ".".join(map(str, drivers.cuda_version() or ()))
    yield Check("CUDA", "ok", f"The NVIDIA driver supports CUDA {version}.")
    for device in drivers.devices("cuda"):
        yield from _check_device(device)


def _check_device(device: _core.Driver) -> Iterator[Check]:
    name = f"GPU {device.device}"
    memory = f"{format_size(device.free_bytes())} of {format_size(device.total_bytes)} free"
    yield Check(name, "ok", f"{device.device_name}, {memory}")
    if device.virtual_memory:
        yield Check(name, "ok", "Has the virtual-memory calls that stitching needs.")
    else:
        yield Check(
            name,
            "problem",
            "Lacks the virtual-memory calls, so the heap uses plain segments and holds more. On a "
            "virtual GPU, ask for unified memory to be enabled; else update the NVIDIA driver.",
        )


def check_heap(driver: str) -> tuple[Check, Usage]:
    """Leave holes in a real heap, then ask for a block larger than any of them."""
    try:
        with gpuheap.Heap(driver=driver, limit=16 * _SELF_TEST_BLOCK) as heap:
            blocks = [heap.alloc(_SELF_TEST_BLOCK) for _ in range(8)]
            for block in blocks[::2]:
                block.free()
            with heap.alloc(3 * _SELF_TEST_BLOCK):
                heap.validate()
            usage, stitching = Usage.of(heap.stats()), heap.stitching
    except gpuheap.Error as error:
        return Check("Heap", "problem", f"The self-test failed on {driver}: {error}"), Usage()
    if not stitching:
        result = f"Allocates and validates on {driver}, in plain segments."
        return Check("Heap", "ok", result), usage
    if not usage.stitched_allocations:
        fault = f"Free pages were not stitched on {driver}. This is a fault in gpuheap."
        return Check("Heap", "problem", fault), usage
    return Check("Heap", "ok", f"Allocates, stitches and validates on {driver}."), usage


def check_checker(driver: str) -> Check:
    """Try the checker in a process of its own, since checking cannot be switched off again."""
    command = [sys.executable, "-m", "gpuheap", "check", "--driver", driver, "--json", "-"]
    program = ["--", sys.executable, "-c", _DOWNLOAD_OF_NOTHING]
    with subprocess.Popen(
        [*command, *program], stdout=PIPE, stderr=PIPE, text=True, start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=_CHECKER_SECONDS)
        except subprocess.TimeoutExpired:
            return Check("Checker", "problem", f"It did not end in {_CHECKER_SECONDS} seconds.")
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # The program is a child of the command.
    result = json.loads(stdout or "{}")
    if gaps := result.get("notes", []) + result.get("unchecked", []):
        return Check("Checker", "problem", " ".join(gaps))
    if not any(finding["kind"] == "uninitialized" for finding in result.get("findings", [])):
        return Check("Checker", "problem", f"It missed a planted error. {stderr.strip()}")
    return Check("Checker", "ok", f"Watches the work on {driver}, and finds a planted error.")


def check_shim() -> Check:
    program = "from gpuheap._base import drivers; exit(not drivers.behind_shim())"
    try:
        variables = os.environ | shim.variables() | {"GPUHEAP_DRIVER": "cuda"}
    except gpuheap.Error as error:
        return Check("Shim", "problem", f"{shim.NOT_IN_PLACE} {error}")
    ran = subprocess.run([sys.executable, "-c", program], env=variables, stderr=PIPE, text=True)
    if ran.returncode != 0:
        return Check("Shim", "problem", f"{shim.NOT_IN_PLACE} {ran.stderr.strip()}")
    return Check("Shim", "ok", "Stands in front of the driver, and serves cudaMalloc.")


def check_other_libraries() -> Iterator[Check]:
    absent = []
    for library in _adapters.GPU_LIBRARIES:
        if library.module == "torch":
            continue
        try:
            importlib.import_module(library.module)
        except Exception as error:  # Importing a broken installation can raise anything.
            if isinstance(error, ModuleNotFoundError) and _is_within(library.module, error.name):
                absent.append(library.name)
            else:
                yield Check(library.name, "problem", f"It cannot be imported: {error}")
        else:
            yield _check_adapter(library)
    if absent:
        yield Check("Libraries", "note", f"Not installed: {', '.join(absent)}.")


def _is_within(module: str, package: str | None) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _check_adapter(library: _adapters.Library) -> Check:
    if not drivers.cuda_library_loads():
        return Check(library.name, "note", "It has no GPU here: there is no NVIDIA driver.")
    try:
        _adapters.attach(library)
    except gpuheap.Error as error:
        return Check(library.name, "problem", str(error))
    if library.module == "jax":
        return Check(library.name, "ok", "It takes its arrays from the heap, through the shim.")
    return Check(library.name, "ok", "It takes the heap as its allocator.")
