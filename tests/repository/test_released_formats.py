"""A repository that a release wrote opens, whole, in every later one. Never remake a fixture."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from berth.repository.layout import Repository
from tests.support.parity import numbers_in
from tests.support.serving import export_to, open_engine, predictor

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = sorted(path.name for path in FIXTURES.glob("format_*") if path.is_dir())


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_gives_the_answers_that_it_gave_then(name):
    recorded = json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))
    repository = Repository(FIXTURES / name)
    assert list(recorded) == [
        f"{n}@{v}" for n in repository.names() for v in repository.versions(n)
    ]
    with open_engine(repository.root, *recorded) as engine:
        for model, then in recorded.items():
            exact = engine.catalog.find(model).manifest.precision == "fp32"
            now = numbers_in(predictor(engine, model)(then["inputs"], **then.get("options", {})))
            assert now == approx(numbers_in(then["results"]), abs=1e-5 if exact else 2e-2)


@pytest.mark.parametrize("name", FORMATS)
def test_a_new_version_can_join_the_old_ones(name, repo, checkpoints):
    shutil.copytree(FIXTURES / name, repo)
    assert export_to(repo, checkpoints["score"]).version == 4
