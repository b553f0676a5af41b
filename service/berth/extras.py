"""Optional dependencies, and how to get them wherever Berth was installed from."""

import shlex
from importlib.metadata import requires
from importlib.util import find_spec

from packaging.requirements import Requirement

from berth.errors import BerthError


def is_installed(*modules: str) -> bool:
    try:
        return all(find_spec(module) is not None for module in modules)
    except ModuleNotFoundError:  # The parent of a dotted name.
        return False


def require_torch(reason: str) -> None:
    if not is_installed("torch"):
        raise missing_extra("torch", reason)


def missing_extra(extra: str, reason: str) -> BerthError:
    """The error for a missing extra, with a pip command that installs it.

    The command lists the packages, since `pip install '.[extra]'` works only in a clone.
    """
    packages = [
        f"{package.name}{package.specifier}"
        for package in map(Requirement, requires("berth-server") or ())
        if package.marker and package.marker.evaluate({"extra": extra})
    ]
    command = shlex.join(["pip", "install", *packages])
    return BerthError(f"{reason}, which needs Berth's [{extra}] extra: {command}")
