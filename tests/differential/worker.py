"""A process that runs programs one after another, and logs each before and after it runs."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path

from differential.generator import write_program

START_SECONDS = 300  # gpuheap may have to compile its bridge to PyTorch.


def work(runner_name: str, log_path: str, seeds: range, deadline: float, patience: float) -> None:
    # The alarm needs no GIL. It prints where the threads are, and ends the process.
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(START_SECONDS)
    runner = pkgutil.resolve_name(runner_name)()
    with Path(log_path).open("w") as log:
        for seed in seeds:
            if time.time() > deadline:
                break
            print(seed, end=" ", file=log, flush=True)
            signal.setitimer(signal.ITIMER_REAL, patience)
            failure = runner.run(seed, write_program(seed))
            print(json.dumps(failure), file=log, flush=True)
            if failure and failure.kind != "wrong data":
                os._exit(0)  # A capture may be open, or the context lost. Another process goes on.


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    work(**job | {"seeds": range(*job["seeds"])})
