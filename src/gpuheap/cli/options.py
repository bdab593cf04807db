"""Options that several commands share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

LimitOption = Annotated[
    str | None,
    typer.Option(
        "--limit",
        metavar="SIZE",
        help="The most that a process may hold on a device, such as 8GiB or 80%.",
    ),
]
DriverOption = Annotated[
    str | None,
    typer.Option(
        "--driver",
        metavar="NAME",
        help="cuda or host. The default is cuda where a GPU is usable.",
    ),
]
NoStitchOption = Annotated[
    bool,
    typer.Option("--no-stitch", help="Use plain segments, and map no pages."),
]
NumPyOption = Annotated[
    bool,
    typer.Option("--numpy", help="Put NumPy's arrays on the host driver's heap."),
]
HtmlOption = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Write a page that works offline."),
]
JsonOption = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Write the result as JSON; - is standard output."),
]


class TakesTarget(TyperCommand):
    """A command whose options end where a program's words begin. Those go to `context.args`.

    The parser never sees them: it would drop a `--` and take `-m` for an unknown option.
    """

    # The context's class is Click's or Typer's own, depending on the version of Typer.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = list(self._leading_options(args))
        target = args[len(options) :]
        super().parse_args(ctx, options)
        ctx.args = target
        return target

    def _leading_options(self, args: list[str]) -> Iterator[str]:
        take_a_value = {
            name
            for option in self.params
            if isinstance(option, TyperOption) and not option.is_flag
            for name in option.opts
        }
        is_value = False
        for word in args:
            is_option = word.startswith("-") and word not in ("-", "--") and word[:2] != "-m"
            if not (is_option or is_value):
                return
            yield word
            is_value = not is_value and word in take_a_value
