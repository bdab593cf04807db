"""Where a command's result goes: text for people and, with --json, an object for programs."""

import json
import sys

import gpuheap
from gpuheap._base.console import say, write_line
from gpuheap._outputs import OutputFile, Outputs
from gpuheap._outputs.kinds import JSON
from gpuheap.cli.usage import Usage
from gpuheap.errors import Error


class Output:
    """Make this before the work starts, and after the command's other files are claimed."""

    def __init__(self, json_path: str | None, outputs: Outputs) -> None:
        self._json_file = None
        if json_path == "-":
            self._json_file = outputs.claim_standard_output("--json", JSON)
        elif json_path is not None:
            self._json_file = outputs.claim("--json", json_path, JSON)
        self._outputs = outputs

    def show(self, text: str) -> None:
        try:
            write_line(text, sys.stderr if self._outputs.take_standard_output else sys.stdout)
        except OSError as error:
            # Python would flush the line again at exit, and complain a second time.
            sys.stdout = None
            # A reader such as `head` has left because it has all that it wants.
            if not isinstance(error, BrokenPipeError):
                raise Error(f"Cannot write the result: {error.strerror}.") from None

    def write_json(self, driver: str, usage: Usage, **details: object) -> None:
        if self._json_file is None:
            return
        # gpuheap/_outputs/kinds.py knows an earlier result by these first keys.
        result = {"version": gpuheap.__version__, "driver": driver, **usage._asdict(), **details}
        deliver(self._json_file, f"{json.dumps(result, indent=2)}\n".encode())


def deliver(file: OutputFile, content: bytes) -> None:
    if (path := file.write(content)) != file.path:
        say(f"Something else has written {file.path}, so the {file.kind.noun} is in {path}.")
