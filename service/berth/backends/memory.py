"""Gives freed memory back to the system."""

import ctypes


def release_free_memory() -> None:
    """glibc would keep the pages of a freed model, and of the copies that loading makes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
