"""The files that a program is told about, as far as its command shows them."""

import itertools
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress

from gpuheap._outputs import Outputs

_STANDARD_INPUT = "/dev/fd/0"


def outputs_beside(command: list[str]) -> Outputs:
    """Return outputs that refuse every path that the command names, whether it exists or not."""
    paths = {_STANDARD_INPUT, shutil.which(command[0]) or command[0]}
    for before, word in itertools.pairwise(command):
        paths.update(_paths_in(word))
        if re.fullmatch(r"-[a-z]*c", before):  # Such as `sh -c` and `bash -lc`.
            with suppress(ValueError):  # Text with an open quote is no shell command.
                paths.update(*map(_paths_in, shlex.split(word)))
    return Outputs(filter(None, paths), "given to the program")


def _paths_in(word: str) -> Iterator[str]:
    """Yield the word, and the X of `--config=X`, `-cX`, `@X`, `X,Y` and `<X`."""
    parts = [word, word.partition("=")[2], *re.split(r"[=,;<>|&@]", word)]
    if re.match(r"-\w", word):
        parts.append(word[2:])
    yield from parts
    yield from map(os.path.expanduser, parts)
