"""One frame of a recorded stack."""

import re
from typing import NamedTuple

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")


class Call(NamedTuple):
    file: str
    line: int
    function: str
    library: str | None  # None for the user's own code.
    source: str = ""

    @property
    def place(self) -> str:
        file = _PACKAGES.sub("", self.file, count=1)
        return f"{file}:{self.line}" if self.line else file

    def __str__(self) -> str:
        return f"{self.place} {self.function}"


class Site(NamedTuple):
    """A line of the user's own code."""

    file: str
    line: int
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def as_json(self) -> dict[str, object]:
        return {"file": self.file, "line": self.line}
