"""`gpuheap doctor`: what works on this machine, and what to do about the rest."""

import typer

from gpuheap._launching.driver_choice import choose_driver, requested_driver
from gpuheap._outputs import Outputs
from gpuheap.cli import doctor_checks
from gpuheap.cli.options import DriverOption, JsonOption
from gpuheap.cli.output import Output
from gpuheap.cli.status import Status


def doctor(driver: DriverOption = None, json: JsonOption = None) -> None:
    """Say what works here, and what to do about the rest.

    Having no GPU or no PyTorch is no failure. Exits with 3 if the heap's self-test fails.
    """
    choice = choose_driver(requested_driver(driver))
    output = Output(json, Outputs())
    choice.announce()
    done: list[doctor_checks.Check] = []

    # Each is shown as it ends, since building the PyTorch bridge takes a while.
    def show(*results: doctor_checks.Check) -> None:
        for check in results:
            first, *rest = check.message.split("\n")
            output.show(f"{check.status:<8} {check.name:<12} {first}")
            for line in rest:
                output.show(f"{'':<21} {line}")
            done.append(check)

    show(doctor_checks.check_python(), doctor_checks.check_environment())
    show(*doctor_checks.check_cuda())
    self_test, usage = doctor_checks.check_heap(choice.name)
    show(self_test)
    show(doctor_checks.check_checker(choice.name))
    show(doctor_checks.check_pytorch())
    show(*doctor_checks.check_other_libraries())

    output.write_json(choice.name, usage, checks=[check._asdict() for check in done])
    if self_test.status == "problem":
        raise typer.Exit(Status.HEAP_FAILED)
