"""Keeping a fork out of gpuheap's late imports.

Most modules are imported by the first call that needs them. A child that is forked meanwhile
inherits the module's lock without the thread that holds it, and its own first call waits forever.
"""

import os
import sys


def _finish_late_imports() -> None:
    # Python has no public list of the imports that are under way.
    machinery = sys.modules["_frozen_importlib"]
    awaited: set[str] = set()
    while names := {n for n in [*machinery._module_locks] if n.startswith("gpuheap.")} - awaited:
        for name in names:
            machinery._lock_unlock_module(name)
        awaited |= names


os.register_at_fork(before=_finish_late_imports)
