"""A native program under the checker, beside `gpuheap run` and compute-sanitizer."""

import math
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import launchers
from benchmarks.figures import Figure
from benchmarks.timing import paired_ratio

STEPS, STEPS_UNDER_SANITIZER = 1000, 20
ORDER = "run", "default", "precise", "default", "run"
SECONDS_EACH = 10


class Timing(NamedTuple):
    step: float
    command: float
    result: str | None


def measure() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        program, result = Path(folder, "native_job"), Path(folder, "result.json")
        source = Path(__file__).with_name("native_job.cu")
        subprocess.run(["nvcc", "-O2", "-g", "-arch=native", source, "-o", program], check=True)
        timings: dict[str, list[Timing]] = {mode: [] for mode in ORDER}
        clean = True
        for mode in ORDER:
            timings[mode].append(_time(launchers.under_gpuheap(mode, result), program, STEPS))
            if mode != "run":
                verdict = launchers.read_result(result)
                clean &= verdict.get("complete", False) and not verdict["findings"]

        step = {mode: min(each.step for each in timings[mode]) for mode in timings}
        step["compute-sanitizer"] = math.nan
        if shutil.which("compute-sanitizer"):
            sanitizer = launchers.under_sanitizer()[:-1]  # Without Python.
            step["compute-sanitizer"] = _time(sanitizer, program, STEPS_UNDER_SANITIZER).step
    ratios = {name: seconds / step["run"] for name, seconds in step.items() if name != "run"}
    yield Figure("A native program's step, over run's", ratios)
    whole = ([each.command for each in timings[mode]] for mode in ("default", "run"))
    yield Figure("The whole command in the mode default", {"Over run": paired_ratio(*whole)})
    results = {each.result for mode in timings for each in timings[mode]}
    same = len(results) == 1 and None not in results
    yield Figure("The native program", {"same results": int(same), "clean": int(clean)})


def _time(launcher: list[str], program: Path, steps: int) -> Timing:
    start = time.monotonic()
    output = launchers.Process([*launcher, str(program), str(steps)]).finish(SECONDS_EACH)
    if said := re.search(r"^steps: (\S+) (\S+)$", output, re.MULTILINE):
        return Timing(float(said[1]) / steps, time.monotonic() - start, said[2])
    launchers.explain(" ".join(launcher), [], output)
    return Timing(math.nan, math.nan, None)
