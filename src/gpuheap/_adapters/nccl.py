"""Keeping NCCL from registering mapped pages.

In a CUDA graph NCCL registers the buffers of a collective by default, but only those that lie
within one page. Ranks can then disagree on how to run it. Frameworks guard against that only where
they see PyTorch's `expandable_segments`.
"""

import contextlib
import os
from pathlib import Path

_GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
_ALLOCATOR_HOOKS = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)
_OFF = ("", "0", "n", "no", "f", "false")


def safe_default() -> dict[str, str]:
    """Return the setting for the environment, where the shim and all ranks read the same."""
    return {_GRAPH_REGISTER: _setting(_GRAPH_REGISTER) or "0"}


def registration_asked_for() -> str | None:
    """Return the setting by which the user wants NCCL to register ordinary tensors, if any."""
    chosen = {name: os.environ.get(name, "") for name in _ALLOCATOR_HOOKS}
    chosen[_GRAPH_REGISTER] = _setting(_GRAPH_REGISTER)
    return next((name for name, value in chosen.items() if value.lower() not in _OFF), None)


def _setting(name: str) -> str:
    """Look where NCCL does: in the environment, then in the user's file and the machine's."""
    if name in os.environ:
        return os.environ[name].strip()
    own_file = os.path.expanduser("~/.nccl.conf")  # noqa: PTH111 - Path raises without a home.
    for path in os.environ.get("NCCL_CONF_FILE") or own_file, "/etc/nccl.conf":
        with contextlib.suppress(OSError):
            for line in Path(path).read_text("utf-8", errors="replace").splitlines():
                if line.startswith(f"{name}="):
                    return line.removeprefix(f"{name}=").strip()
    return ""
