"""Work for the end of a process, while the program's objects are still alive."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable


def at_exit(function: Callable[[], None]) -> None:
    # Numba frees its arrays in the exit hook of `weakref.finalize`. Exit hooks run in reverse
    # order, so having that hook registered first lets `function` see the arrays alive.
    weakref.finalize(at_exit, int)
    atexit.register(function)
    at_exit_of_forked_workers(function)


def at_exit_of_forked_workers(function: Callable[[], None]) -> None:
    """A forked worker of `multiprocessing` runs its own exit hooks, and not Python's."""

    def register() -> None:
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(
                function, lambda last: util.Finalize(None, last, exitpriority=-1000)
            )

    os.register_at_fork(after_in_child=register)
