"""torch is optional."""

from importlib.util import find_spec

from berth.errors import BerthError


def torch_is_installed() -> bool:
    return find_spec("torch") is not None


def require_torch(reason: str) -> None:
    if not torch_is_installed():
        raise BerthError(f"{reason}, which takes torch: pip install '.[torch]'")
