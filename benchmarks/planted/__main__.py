"""Usage: python -m benchmarks.planted MODULE wrong|right PROGRAM..."""

import faulthandler
import importlib
import signal
import sys

import gpuheap
from gpuheap._base import settings

faulthandler.enable()
faulthandler.register(signal.SIGTERM, chain=True)  # So that a time-out shows where it hung.
module, twin, *names = sys.argv[1:]
programs = importlib.import_module(module)
for name in names:
    getattr(programs, name)(twin == "wrong")
    programs.synchronize()
    # In place of the check at its exit, which a later program's fault would prevent.
    if name != names[-1] and settings.check_mode():
        gpuheap.verify()
    print("finished", name, flush=True)
