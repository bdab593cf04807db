"""Runs the named parts, or all of them, and prints every result that the folder holds."""

import argparse
import functools
from pathlib import Path

import gpuheap
from benchmarks import (
    checker_corpus,
    checker_jobs,
    copies,
    figures,
    import_speed,
    jobs,
    kernel_pressure,
    kernel_speed,
    largest_batch,
    latency,
    libraries,
    pinned,
    replays,
    report_speed,
    scale,
)

PARTS = {
    "latency": latency.measure,
    "scale": scale.measure,
    "traces": replays.measure,
    **{name: functools.partial(jobs.measure, name) for name in jobs.MOST_HELD},
    "libraries": libraries.measure,
    "largest_batch": largest_batch.measure,
    "copies": copies.measure,
    "pinned": pinned.measure,
    "kernel_speed": kernel_speed.measure,
    "kernel_pressure": kernel_pressure.measure,
    "checker_corpus": checker_corpus.measure,
    "checker_jobs": checker_jobs.measure,
    "report": report_speed.measure,
    "import": import_speed.measure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--results", type=Path, required=True)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    try:
        figures.claim(options.results)
    except gpuheap.Error as error:
        parser.error(str(error))
    for part in options.parts or PARTS:
        print(f"measuring {part}", flush=True)
        measured = []
        for figure in PARTS[part]():
            measured.append(figure)
            figures.save(options.results, part, measured)  # At once, in case the rest fails.
    print(figures.tabulate(options.results, PARTS))
