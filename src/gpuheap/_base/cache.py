"""The user's own folder for what gpuheap makes once and then loads as code."""

import grp
import os
import pwd
import stat
from pathlib import Path

from gpuheap.errors import Error

VARIABLE = "GPUHEAP_CACHE"


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    # Without links, which could lead elsewhere after the check.
    folder = Path(os.path.realpath(os.environ.get(VARIABLE) or Path(home, "gpuheap")))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(folder, str(error)) from error
    if not is_trusted(folder):
        raise unusable(folder, "other users can write to it")
    return folder


def is_trusted(path: Path) -> bool:
    """Whether it exists, and only this user and root can change it. It will be loaded as code."""
    if not path.exists():
        return False
    status = path.lstat()  # A link has every permission, and so is never trusted.
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
        return False
    return not status.st_mode & stat.S_IWGRP or _is_own_group(status.st_uid, status.st_gid)


def _is_own_group(user_id: int, group_id: int) -> bool:
    """Many systems give each user a group of the same name, and let that write by default."""
    try:
        user, group = pwd.getpwuid(user_id), grp.getgrgid(group_id)
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user.pw_name}


def unusable(folder: Path, cause: str) -> Error:
    return Error(
        f"The cache {folder} cannot be used ({cause}). Set {VARIABLE} to a "
        f"folder that only you can write to."
    )
