import os

import pytest

pytest.register_assert_rewrite("tests.deploy.programs")

from tests.deploy.containers import built, unpacked  # noqa: E402
from tests.deploy.programs import PROJECT  # noqa: E402


@pytest.fixture(scope="session")
def image():
    """The CPU image, built on BASE if that is set. IMAGE names one that is built already."""
    base = [f"--build-arg=BASE={os.environ['BASE']}"] if os.environ.get("BASE") else []
    name = os.environ.get("IMAGE")
    with unpacked(name) if name else built(PROJECT, *base) as image:
        yield image


@pytest.fixture(scope="session")
def baked_image(image, tiny_repo):
    recipe = PROJECT / "deploy/baked.Dockerfile"
    with built(tiny_repo, f"--file={recipe}", f"--build-arg=IMAGE={image.name}") as baked:
        yield baked
