"""Runs each named suite with and without gpuheap, and fails on a difference with no known cause.

With --check it also fails on any error or warning of the checker that is not known to be real.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tools.library_suites.suites import SUITES, Suite

ROOT = Path(__file__).parents[2]


class Outcome(NamedTuple):
    status: str
    digest: str | None
    """Of what the test computed, if it says."""


def run(suite: Suite, folder: Path, launcher: list[str], processes: int) -> dict[str, Outcome]:
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / "results.xml"
    results.unlink(missing_ok=True)
    (folder / "pytest.ini").write_text("[pytest]\njunit_family = xunit1\n")
    command = [sys.executable, *launcher, "-m", "pytest", "-q", "-c", "pytest.ini", "--tb=short"]
    command += ["-n", str(processes), "--timeout=300", f"--junitxml={results}", "--durations=20"]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Some samples are made in the order of a set of strings.
    variables = {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    with (folder / "log").open("w") as log:
        command += suite.arguments(folder)
        subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
    if not results.exists():
        sys.exit(f"pytest left no results. See {folder / 'log'}.")
    return dict(map(_read_case, ElementTree.parse(results).iter("testcase")))


def _read_case(case: ElementTree.Element) -> tuple[str, Outcome]:
    tags = {child.tag for child in case}
    failed, digest = tags & {"failure", "error"}, case.find(".//property[@name='digest']")
    status = "failed" if failed else "skipped" if "skipped" in tags else "passed"
    name = f"{case.get('classname')}::{case.get('name')}"
    return name, Outcome(status, None if digest is None else digest.get("value"))


def is_clean(summary: dict, suite: Suite) -> bool:
    """Print the checker's verdict. A run in which it saw no block is not clean."""
    complaints = [each for each in summary["findings"] if each["severity"] != "advice"]
    blocks, calls = summary["checked_blocks"], summary["watched_calls"]
    print(f"  {len(complaints)} errors and warnings in {blocks:,} blocks and {calls:,} calls")
    causes = [
        next((error.cause for error in suite.errors if error.explains(each)), None)
        for each in complaints
    ]
    for finding, cause in zip(complaints, causes, strict=True):
        print(
            f"  {finding['message']} {cause}" if cause else f"  UNEXPLAINED {json.dumps(finding)}"
        )
    for line in *summary["unchecked"], *summary["notes"]:
        print(f"  {line}")
    return blocks > 0 and all(causes)


def compare(name: str, folder: Path, processes: int, check: bool) -> bool:
    suite, summary_file = SUITES[name], folder / "summary.json"
    launcher = ["-m", "gpuheap", "check" if check else "run", "--json", str(summary_file)]
    launcher += suite.options
    with ThreadPoolExecutor() as both:
        without = both.submit(run, suite, folder / "plain", [], processes)
        ours, plain = run(suite, folder / "gpuheap", launcher, processes), without.result()

    for side, outcomes in ("without gpuheap", plain), ("with gpuheap", ours):
        counts = Counter(outcome.status for outcome in outcomes.values())
        figures = ", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "skipped"))
        print(f"{name} {side}: {figures}")
    summary = json.loads(summary_file.read_text())
    usage = summary["libraries"].get(suite.library, {})
    print(f"  {usage.get('allocations', 0):,} allocations by {suite.library} on the heap")
    clean = not check or is_clean(summary, suite)

    explained = True
    for test in sorted(plain.keys() | ours.keys()):
        if plain.get(test) != ours.get(test):
            causes = [cause for pattern, cause in suite.causes.items() if fnmatch(test, pattern)]
            explained &= bool(causes)
            before, after = (side.get(test, Outcome("absent", None)) for side in (plain, ours))
            change = f"{before.status}, then {after.status}"
            change += ", with other results" if before.status == after.status else ""
            print(f"  {test}: {change}. {causes[0] if causes else 'UNEXPLAINED'}")
    ran = bool(usage) and any(each.status == "passed" for each in ours.values())
    return ran and explained and clean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--check", action="store_true", help="use `gpuheap check`, not `run`")
    parser.add_argument("--processes", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 1))
    options = parser.parse_args()
    logs = options.logs.absolute()
    good = [compare(name, logs / name, options.processes, options.check) for name in options.suites]
    sys.exit(good.count(False))
