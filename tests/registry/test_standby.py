"""The version that a promotion replaced stays in memory for a rollback."""

import shutil
import weakref

import pytest
from pytest import approx

from berth.engine import model as loading
from berth.repository import removing
from berth.repository.layout import Reference, Repository
from berth.repository.promoting import promote, roll_back, start_trial
from tests.support.releases import publish_copy
from tests.support.serving import open_engine, predictor, refresh, wait_until


@pytest.fixture
def repository(repo, tiny_repo):
    """Version 1 of each name is live, and version 2 is staged."""
    for name in ("model", "other"):
        publish_copy(repo, tiny_repo / "score/1", name)
        publish_copy(repo, tiny_repo / "stars/1", name, staged=True)
    return Repository(repo)


@pytest.fixture
def engine(repository):
    with open_engine(repository.root, poll_interval=0) as engine:
        yield engine


def poll(engine):
    refresh(engine)


def replace(engine, repository, name="model"):
    """Promotes version 2, and returns a weak reference to the model that was live."""
    first = weakref.ref(engine.catalog.find(name))
    promote(repository, name, 2)
    poll(engine)
    assert engine.catalog.find(name).version == 2
    return first


def counted(engine, what):
    labels = {"model": "model", "version": "1"}
    return engine.metrics.registry.get_sample_value(f"berth_model_{what}_total", labels) or 0


def test_a_rollback_loads_nothing_and_frees_the_version_that_it_ends(engine, repository):
    expected = predictor(engine, "model")("a")
    first = replace(engine, repository)
    second = weakref.ref(engine.catalog.find("model"))
    roll_back(repository, "model")
    poll(engine)
    assert engine.catalog.find("model") is first()
    assert predictor(engine, "model")("a") == expected
    assert (counted(engine, "loads"), counted(engine, "unloads"), second()) == (1, 0, None)


def test_it_goes_when_its_time_is_up(engine, repository, monkeypatch):
    first = replace(engine, repository)
    assert first()
    monkeypatch.setattr("berth.registry.controller.STANDBY_SECONDS", 0)
    poll(engine)
    assert (first(), counted(engine, "unloads")) == (None, 1)
    roll_back(repository, "model")
    poll(engine)
    assert (engine.catalog.find("model").version, counted(engine, "loads")) == (1, 2)


def test_a_rollback_whose_version_cannot_be_read_keeps_the_one_that_serves(
    engine, repository, tiny_repo, monkeypatch
):
    monkeypatch.setattr("berth.registry.controller.STANDBY_SECONDS", 0)
    replace(engine, repository)
    publish_copy(repository.root, tiny_repo / "score/1", "model")
    poll(engine)
    roll_back(repository, "model")
    (tokenizer := repository.version_folder("model", 2) / "tokenizer.json").unlink()
    tokenizer.write_text("half copied")
    poll(engine)
    assert engine.catalog.find("model").version == 3


@pytest.mark.parametrize("removed", ["model@1", "model"])
def test_it_goes_when_it_is_removed(engine, repository, removed):
    first = replace(engine, repository)
    removing.remove(repository, Reference.parse(removed))
    poll(engine)
    poll(engine)  # A deletion counts once two polls agree.
    assert first() is None


def test_it_goes_before_another_version_loads(engine, repository, monkeypatch):
    first, load_model, seen = replace(engine, repository), loading.load_model, []
    monkeypatch.setattr(loading, "load_model", lambda *a: seen.append(first()) or load_model(*a))
    start_trial(repository, "other", 2, 0.5)
    poll(engine)
    assert seen == [None]


def test_it_answers_for_its_number_until_that_is_another_export(engine, repository, tiny_repo):
    expected = predictor(engine, "model")("a")
    replace(engine, repository)
    assert predictor(engine, "model@1")("a") == expected
    assert counted(engine, "loads") == 1
    shutil.copytree(tiny_repo / "stars/1", repository.root / "model/1", dirs_exist_ok=True)
    wait_until(lambda: predictor(engine, "model@1")("a")[0]["score"] == approx(4.7))


def test_a_rollback_gets_it_before_a_load_in_the_same_poll(engine, repository, tiny_repo):
    first = replace(engine, repository, "other")
    publish_copy(repository.root, tiny_repo / "stars/1")
    roll_back(repository, "other")
    poll(engine)
    assert engine.catalog.find("other") is first()


def test_it_outlasts_the_retries_of_a_broken_version(engine, repository, monkeypatch):
    monkeypatch.setattr("berth.registry.store.RETRY_SECONDS", 0)
    promote(repository, "other", 2)
    (repository.root / "other/2/tokenizer.json").write_text("{}")
    poll(engine)
    assert Reference("other", 2) in engine.catalog.failures
    assert replace(engine, repository)()


def test_only_the_latest_is_kept(engine, repository):
    for name in ("model", "other"):
        start_trial(repository, name, 2, 0.5)
    poll(engine)
    first, latest = replace(engine, repository), replace(engine, repository, "other")
    assert first() is None
    assert latest()


def test_the_end_of_a_trial_leaves_it_alone(engine, repository):
    replace(engine, repository)
    start_trial(repository, "model", 1, 0.5)
    poll(engine)
    latest = replace(engine, repository, "other")
    roll_back(repository, "model")
    poll(engine)
    assert latest()


def test_a_plain_export_keeps_nothing(engine, repository, tiny_repo):
    promote(repository, "model", 1)
    first = weakref.ref(engine.catalog.find("model"))
    publish_copy(repository.root, tiny_repo / "stars/1")
    poll(engine)
    assert (engine.catalog.find("model").version, first()) == (3, None)


def test_it_never_answers_for_another_export_of_its_number(engine, repository, tiny_repo):
    first = replace(engine, repository)
    shutil.copytree(tiny_repo / "stars/1", repository.root / "model/1", dirs_exist_ok=True)
    roll_back(repository, "model")
    poll(engine)
    assert (engine.catalog.find("model").version, first()) == (1, None)
    assert predictor(engine, "model")("a")[0]["score"] == approx(4.7)
