"""One adapter a library. Each is loaded only once the program has imported its library."""

import functools
import importlib
import sys
import warnings

from gpuheap import runlog
from gpuheap.adapters.import_hook import after_import
from gpuheap.errors import Error, FallbackWarning

_LIBRARIES = ("torch",)


def install() -> None:
    for library in _LIBRARIES:
        if sys.modules.get(library) is not None:
            _attach(library)
        else:
            after_import(library, functools.partial(_attach_or_warn, library))


def warn(message: str) -> None:
    """Tell the user now, and again in the summary, where no warning filter can hide it."""
    runlog.note(message)
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _attach(library: str) -> None:
    importlib.import_module(f"{__name__}.{library}").attach()


def _attach_or_warn(library: str) -> None:
    # Raising would break the program's own import statement.
    try:
        _attach(library)
    except Error as error:
        warn(str(error))
