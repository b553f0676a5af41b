"""Puts a server's memory in huge pages, which speeds up reading its weights on every run."""

import os
import sys

_VARIABLE = "GLIBC_TUNABLES"
_TUNABLE = "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """Restarts the process with huge pages on, unless the user has set that tunable.

    glibc reads its tunables only when a process starts.
    """
    given = os.environ.get(_VARIABLE, "")
    if sys.platform == "linux" and _TUNABLE not in given:
        os.environ[_VARIABLE] = f"{given}:{_TUNABLE}=1".removeprefix(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
