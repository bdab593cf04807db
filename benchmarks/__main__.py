"""Runs the named parts, or all of them, and prints every result that the file holds."""

import argparse
import sys
from pathlib import Path

import gpuheap
from benchmarks import figures
from benchmarks.parts import PARTS, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--print-only", action="store_true", help="measure nothing")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    try:
        figures.claim(options.results)
    except gpuheap.Error as error:
        parser.error(str(error))
    failed = [] if options.print_only else run(options.parts or list(PARTS), options.results)
    print(figures.tabulate(options.results, PARTS))
    if failed:
        sys.exit(f"These parts failed, in whole or in part: {', '.join(failed)}.")
