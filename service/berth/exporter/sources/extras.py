"""torch is optional."""

from berth.extras import is_installed, missing_extra


def torch_is_installed() -> bool:
    return is_installed("torch")


def require_torch(reason: str) -> None:
    if not torch_is_installed():
        raise missing_extra("torch", reason)
