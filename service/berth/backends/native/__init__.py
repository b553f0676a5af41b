"""Berth's own CPU kernels. `csrc/` is built into `_core` where there is a compiler for it."""

import platform


def why_unavailable() -> str | None:
    if platform.machine() not in ("x86_64", "aarch64", "arm64"):
        return f"they are for x86-64 and 64-bit Arm, and this CPU is {platform.machine()}"
    try:
        from berth.backends.native import _core
    except ImportError:
        return (
            "they were not built. Install Berth again where there are Python's headers "
            "and GCC 11, Clang 14 or later"
        )
    return None if _core.instruction_sets() else "they need AVX2, which this CPU lacks"


def has_int16_attention() -> bool:
    """Whether attention uses int16 multiplies on this CPU. On Arm they are no faster."""
    return platform.machine() == "x86_64" and not why_unavailable()
