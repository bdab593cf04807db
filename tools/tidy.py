"""Runs clang-tidy on the sources that have not already passed it as they are now.

Usage: python tools/tidy.py BUILD_FOLDER, for the files of cpp/ in its compile_commands.json.

A pass is remembered under a digest of the linter's version and settings, the compiler's flags, and
the whole text of the source and of every header that it includes. The text keeps the comments and
macros that preprocessing would drop, because checks read them. A failure is never remembered.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuheap-tidy")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def digest_of(source: Path, flags: Sequence[str]) -> str:
    """The checkout's own path is left out, so that a pass also holds in another clone."""
    rule = output_of("c++", *flags, "-M", "-MT", "target", source)
    inputs = shlex.split(rule.replace("\\\n", ""))[1:]
    linter = (output_of(CLANG_TIDY, ask, source, "--") for ask in ("--version", "--dump-config"))
    digest = hashlib.sha256("\0".join([*linter, *flags, *inputs]).replace(str(ROOT), "").encode())
    for name in inputs:
        digest.update(hashlib.sha256(Path(name).read_bytes()).digest())
    return digest.hexdigest()


def is_tidy(source: Path, flags: Sequence[str]) -> bool:
    """Print what is wrong with the source, if anything is."""
    digest = digest_of(source, flags)
    if (PASSES / digest).exists():
        return True
    command = CLANG_TIDY, "--quiet", source, "--", *flags
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="", flush=True)
        return False
    # If a file was edited meanwhile, it is not known which text passed.
    if digest_of(source, flags) == digest:
        PASSES.mkdir(parents=True, exist_ok=True)
        (PASSES / digest).touch()
    return True


def main(build: Path) -> None:
    sources, flags = [], []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (source := Path(entry["file"]).resolve()).is_relative_to(ROOT / "cpp"):
            words = shlex.split(entry["command"])
            sources.append(source)
            flags.append(words[1 : words.index("-o")])
    if unbuilt := set((ROOT / "cpp").rglob("*.cpp")) - set(sources):
        sys.exit(f"{build} has no command that compiles {', '.join(map(str, sorted(unbuilt)))}.")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        verdicts = list(threads.map(is_tidy, sources, flags))
    print(f"{sum(verdicts)} of {len(verdicts)} sources pass clang-tidy.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
