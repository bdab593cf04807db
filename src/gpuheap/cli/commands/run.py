"""`gpuheap run`: run an unchanged program on the heap."""

from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from gpuheap import drivers, runlog
from gpuheap.cli.driver_choice import (
    DriverChoice,
    choose_driver,
    choose_driver_in_child,
    requested_driver,
)
from gpuheap.cli.options import DriverOption, JsonOption, LimitOption, NoStitchOption
from gpuheap.cli.output import Output
from gpuheap.cli.program import summary
from gpuheap.cli.program.environment import program_environment
from gpuheap.cli.program.supervisor import exit_like, supervise
from gpuheap.cli.program.target import parse_target
from gpuheap.sizes import parse_limit


def run(
    context: typer.Context,
    limit: LimitOption = None,
    driver: DriverOption = None,
    no_stitch: NoStitchOption = False,
    json: JsonOption = None,
) -> None:
    """Run an unchanged program on the heap.

    TARGET is `script.py ARGS`, `-m module ARGS` or `-- COMMAND ARGS`. Options come before it.
    Writes a summary to standard error, and exits as the program did.
    """
    target = parse_target(context.args)
    parse_limit(limit)
    choice = _choose_before_run(requested_driver(driver))
    output = Output(json, source=target.script)
    if choice:
        choice.announce()

    with TemporaryDirectory(prefix="gpuheap-run-", ignore_cleanup_errors=True) as directory:
        environment = program_environment(
            directory, driver=driver, limit=limit, no_stitch=no_stitch
        )
        returncode = supervise(target.command, environment)
        log = runlog.read(Path(directory))

    if not choice:
        choice = _choose_after_run(log)
        choice.announce()
    summary.report(log, choice.name, returncode, output)
    exit_like(returncode)


def _choose_before_run(requested: str | None) -> DriverChoice | None:
    """Return None where the answer would delay the program and its heaps will give it anyway."""
    if requested == "host" or not drivers.cuda_library_loads():
        return choose_driver(requested)
    return None if requested is None else choose_driver_in_child(requested)


def _choose_after_run(log: runlog.RunLog) -> DriverChoice:
    if any(heap.driver == "cuda" for heap in log.heaps):
        return DriverChoice("cuda")
    choice = choose_driver_in_child(None)
    # A program can put its heaps on the host though the GPU is usable.
    return DriverChoice("host", choice.fallback_cause) if log.heaps else choice
