"""Which driver a command uses, and telling the user when that is not the GPU."""

import multiprocessing
import warnings
from typing import NamedTuple

from gpuheap._base import drivers, settings
from gpuheap._base.console import say
from gpuheap.errors import Error, FallbackWarning


class DriverChoice(NamedTuple):
    name: str
    fallback_cause: str | None = None
    """Why CUDA is unusable, if the host driver was not asked for."""

    def announce(self) -> None:
        if self.fallback_cause is not None:
            say(f"Using the host driver, as no GPU is usable: {self.fallback_cause}")
        elif self.name == "host":
            say("Using the host driver: blocks are process memory, not GPU memory.")


def requested_driver(option: str | None) -> str | None:
    """Return the driver that the user names, if any. Raises if any gpuheap variable is bad."""
    from_environment = settings.from_environment().driver
    return settings.parse_driver(option) or from_environment


def choose_driver(requested: str | None) -> DriverChoice:
    """Resolve a request, which may initialise CUDA in this process."""
    # The announcement gives the cause, so the library's warning would say it twice.
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        name = drivers.resolve(requested)
    fell_back = name == "host" and requested is None
    return DriverChoice(name, drivers.cuda_problem() if fell_back else None)


def choose_driver_in_child(requested: str | None) -> DriverChoice:
    """Keep CUDA out of a supervisor, where it would hold the device open and take signals."""
    processes = multiprocessing.get_context("fork")
    receiver, sender = processes.Pipe(duplex=False)

    def answer() -> None:
        try:
            sender.send(choose_driver(requested))
        except Error as error:
            sender.send(error)

    child = processes.Process(target=answer)
    with sender:
        child.start()
    child.join()
    try:
        choice: DriverChoice | Error = receiver.recv()
    except EOFError:
        raise Error(f"Starting the CUDA driver crashed with status {child.exitcode}.") from None
    if isinstance(choice, Error):
        raise choice
    return choice
