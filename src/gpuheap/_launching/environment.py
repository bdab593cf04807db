"""Settings travel in the environment, so they reach every process that the program starts."""

import os
from pathlib import Path

BOOT_DIRECTORY = Path(__file__).with_name("boot")

_LOCALES_THAT_PYTHON_SETS = ("C.UTF-8", "C.utf8", "UTF-8")


def program_environment(variables: dict[str, str | None]) -> dict[str, str]:
    """Return the environment with `variables` set. One whose value is None stays as it is."""
    # An empty entry would add the working directory to the program's search path.
    search_path = filter(None, [str(BOOT_DIRECTORY), os.environ.get("PYTHONPATH")])
    changes = variables | {"PYTHONPATH": os.pathsep.join(search_path)}
    return _as_given() | {name: value for name, value in changes.items() if value is not None}


def _as_given() -> dict[str, str]:
    """Undo the LC_CTYPE that Python sets in the C locale, which would change the program's text."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in _LOCALES_THAT_PYTHON_SETS:
        del environment["LC_CTYPE"]
        for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                environment["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return environment
