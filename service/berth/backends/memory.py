"""Gives freed memory back to the system."""

import ctypes


def release_free_memory() -> None:
    """Trims the heap. glibc would keep the pages of freed models and of load-time copies."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
