"""A backend that is registered from outside, and never sees a padded tensor."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from berth.backends import BACKENDS, Registration
from berth.backends.base import Backend, Session
from berth.backends.onnx_runtime import CpuBackend
from berth.errors import BerthError
from tests.support.serving import loaded_models, open_engine, predictor

RELEASED = Path(__file__).parents[1] / "fixtures/format_1_every_task"


class RowByRow(Backend):
    batch_rows, batch_tokens = 7, 77

    def open(self, version):
        return RowByRowSession(CpuBackend(self.settings).open(version))


class RowByRowSession(Session):
    def __init__(self, session):
        self._session = session

    def run(self, batch, *, intra_op=False):
        return np.concatenate([self._session.run(batch.select([i])) for i in range(len(batch))])


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(BACKENDS, "rows", Registration(cpu=f"{__name__}:RowByRow"))


@pytest.fixture
def released(repo):
    return shutil.copytree(RELEASED, repo)


def test_released_probes_are_replayed_as_rows(released):
    names = sorted(path.parent.name for path in released.glob("*/1"))
    with open_engine(released, *(f"{name}@1" for name in names), backend="rows") as engine:
        assert [model.name for model in loaded_models(engine)] == names
        limits = engine.catalog.find("traced").batch_limits
        assert (limits.max_rows, limits.max_tokens, limits.padding) == (7, 77, None)
        assert len(predictor(engine, "masks")("[MASK] key [MASK]")[0]["masks"]) == 2


@pytest.mark.parametrize("name", ["topics@1", "entities@1", "masks@1"])
def test_outputs_for_the_wrong_rows_fail_the_probes(released, monkeypatch, name):
    run = RowByRowSession.run

    def run_backwards(session, batch, **_):
        return run(session, batch.select(list(reversed(range(len(batch))))))

    monkeypatch.setattr(RowByRowSession, "run", run_backwards)
    with open_engine(released, name, backend="rows") as engine:
        [cause] = engine.catalog.failures.values()
    assert "differ from those stored" in cause


@pytest.mark.parametrize(
    ("name", "inputs", "shapes"),
    [("topics", ["a", "a a a"], [(3,), (3,)]), ("entities", ["a", "a a a"], [(3, 5), (5, 5)])],
)
def test_the_padding_adapter_returns_no_padding(engine, name, inputs, shapes):
    model = engine.catalog.find(name)
    outputs = model.run([model.tensorizer.encode(text) for text in inputs])
    assert list(map(np.shape, outputs)) == shapes


def test_it_takes_only_its_own_devices_and_settings(tiny_repo):
    with pytest.raises(BerthError, match="--backend rows does not take --device cuda"):
        open_engine(tiny_repo, backend="rows", device="cuda")
    with pytest.raises(BerthError, match="need --backend triton"):
        open_engine(tiny_repo, backend="rows", triton_tls=True)
