"""A loaded model is unaffected by its files, until other files have been verified whole."""

import shutil

import pytest
from pytest import approx

import berth
from berth.registry.watcher import Watcher
from berth.repository import variants
from berth.repository.layout import LEDGER_FILE, RELEASE_FILE, Reference, Repository
from berth.repository.manifest import read_manifest
from berth.repository.promoting import roll_back
from tests.support.serving import (
    export_to,
    open_engine,
    predictor,
    refresh,
    running_server,
    wait_until,
)
from tests.support.traffic import traffic

BACKENDS = ["auto", "onnxruntime", "openvino"]
TEXT = "the key"
STARS = 4.7


@pytest.fixture(scope="module")
def exports(tmp_path_factory, checkpoints):
    """Two repositories, each with its own tickets@1."""
    root = tmp_path_factory.mktemp("exports")
    for name in ("score", "stars"):
        export_to(root / name, checkpoints[name], name="tickets")
    return root


@pytest.fixture
def repo(repo, exports):
    return shutil.copytree(exports / "score", repo)


def score_of(engine):
    return predictor(engine, "tickets")(TEXT)[0]["score"]


def scores_of(replies):
    return [reply.raise_for_status().json()["results"][0]["score"] for reply in list(replies)]


def poll(engine):
    refresh(engine)


def overwrite_in_place(path):
    with path.open("r+b") as file:
        file.write(b"\x3f" * path.stat().st_size)


def truncate(path):
    path.write_bytes(b"")


@pytest.fixture
def wait(monkeypatch):
    """A function that returns once the repository has been polled three times."""
    polls, is_absent = [], Repository.is_absent
    monkeypatch.setattr(Repository, "is_absent", lambda self: polls.append(1) or is_absent(self))

    def wait():
        seen = len(polls)
        wait_until(lambda: len(polls) > seen + 3)

    return wait


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_server_survives_its_files_and_then_takes_another_export(repo, exports, backend):
    with (
        running_server("--repo", repo, "--backend", backend, "--poll-interval=0.02") as server,
        traffic(server, "/v1/regress", {"inputs": TEXT}, clients=2) as replies,
    ):

        def wait_for_replies():
            seen = len(replies)
            wait_until(lambda: len(replies) > seen + 10 or server.process.poll())

        def failures():
            return server.get("/v1/models").json()["failed"]

        wait_for_replies()
        for damage in (overwrite_in_place, truncate):
            for path in (repo / "tickets/1").iterdir():
                damage(path)
            wait_for_replies()
            assert "stays as it was loaded" in wait_until(failures)[0]["error"]
            assert server.post("/v2/repository/index").json()[0]["state"] == "READY"
            shutil.copytree(exports / "score", repo, dirs_exist_ok=True)
            wait_until(lambda: not failures())
        old = scores_of(replies)
        assert old == [approx(old[0], abs=1e-5)] * len(old) != [approx(STARS)] * len(old)
        assert "Replaced" not in server.log

        # At this interval, a stall of 20 ms beside the ledger would count as `berth remove`.
        (repo / LEDGER_FILE).unlink()
        shutil.rmtree(repo)
        wait_for_replies()
        shutil.copytree(exports / "stars", repo, ignore=shutil.ignore_patterns(LEDGER_FILE))
        wait_until(lambda: scores_of(replies)[-1] == approx(STARS))
        wait_until(lambda: "Replaced tickets@1" in server.log)
    assert all(score in (approx(old[0], abs=1e-5), approx(STARS)) for score in scores_of(replies))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_in_a_python_program_survives_its_files(repo, backend):
    with berth.load("tickets", repo=repo, backend=backend) as model:
        expected = model.predict(TEXT)
        for damage in (overwrite_in_place, truncate):
            for path in (repo / "tickets/1").iterdir():
                damage(path)
            assert model.predict(TEXT) == expected


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bytes_that_were_verified_are_the_ones_loaded(repo, backend, monkeypatch):
    with open_engine(repo) as engine:
        expected = score_of(engine)
    read_verified = variants.read_verified

    def read_then_damage(folder, *rest):
        contents = read_verified(folder, *rest)
        for path in folder.iterdir():
            overwrite_in_place(path)
        return contents

    monkeypatch.setattr(variants, "read_verified", read_then_damage)
    with open_engine(repo, backend=backend, poll_interval=0) as engine:
        assert score_of(engine) == approx(expected, abs=1e-5)


@pytest.mark.parametrize("wanted", [[], ["tickets@1"]], ids=["newest", "pinned"])
def test_an_export_into_a_removed_repository_is_served(repo, checkpoints, wanted, caplog):
    with open_engine(repo, *wanted, poll_interval=0.02) as engine:
        (repo / LEDGER_FILE).unlink()  # Or a stall of 20 ms would count as `berth remove`.
        shutil.rmtree(repo)
        export_to(repo, checkpoints["stars"], name="tickets")
        wait_until(lambda: score_of(engine) == approx(STARS))
        wait_until(lambda: "Replaced tickets@1" in caplog.text)


def test_a_swapped_symlink_is_followed(exports, tmp_path):
    link, staged = tmp_path / "current", tmp_path / "next"
    link.symlink_to(exports / "score")
    with open_engine(link, poll_interval=0.02) as engine:
        staged.symlink_to(exports / "stars")
        staged.replace(link)
        wait_until(lambda: score_of(engine) == approx(STARS))


@pytest.mark.parametrize("loaded", ["1", "2"], ids=["same version", "another version"])
def test_the_loaded_model_serves_through_a_slow_copy(repo, exports, loaded, wait):
    (repo / "tickets/1").rename(repo / "tickets" / loaded)
    source = exports / "stars/tickets/1"
    with open_engine(repo, poll_interval=0.005) as engine:
        old = score_of(engine)
        repo.rename(repo.with_name("old"))
        for folder in (repo, repo / "tickets", repo / "tickets/1"):
            folder.mkdir()
            wait()
            assert score_of(engine) == old
        for name in ("manifest.json", *read_manifest(source).checksums):
            content = (source / name).read_bytes()
            (repo / "tickets/1" / name).write_bytes(content[:-100])
            wait()
            assert score_of(engine) == old
            assert Reference("tickets", 1) in engine.catalog.failures
            (repo / "tickets/1" / name).write_bytes(content)
        wait_until(lambda: score_of(engine) == approx(STARS))
        assert not engine.catalog.failures


def test_a_version_that_is_missing_stays_while_others_are_being_written(repo, wait, monkeypatch):
    shutil.copytree(repo / "tickets", repo / "other")
    writing, file_states = True, Repository.file_states

    def still_growing(*arguments):
        if writing:
            with (repo / "other/1/growing").open("ab") as file:
                file.write(b".")
        return file_states(*arguments)

    with open_engine(repo, poll_interval=0.005) as engine:
        monkeypatch.setattr(Repository, "file_states", still_growing)
        (repo / "tickets").rename(repo.with_name("away"))
        wait()
        assert score_of(engine)
        writing = False
        wait_until(lambda: "tickets" not in engine.catalog.routes)


@pytest.mark.parametrize("returns", [False, True], ids=["for good", "and returns"])
@pytest.mark.parametrize("wanted", [[], ["tickets"]], ids=["all", "named"])
def test_a_version_that_goes_during_a_poll_stays(repo, exports, wanted, returns, monkeypatch):
    list_model = Watcher._list

    def list_without_it(*arguments):
        shutil.rmtree(repo / "tickets")
        listing = list_model(*arguments)
        if returns:
            shutil.copytree(exports / "score/tickets", repo / "tickets")
        return listing

    with open_engine(repo, *wanted, poll_interval=0) as engine:
        old = score_of(engine)
        monkeypatch.setattr(Watcher, "_list", list_without_it)
        poll(engine)
        assert score_of(engine) == old


@pytest.mark.parametrize("polls_between", [0, 1])
def test_the_start_of_a_copy_does_not_confirm_the_end_of_a_deletion(repo, polls_between):
    with open_engine(repo, poll_interval=0) as engine:
        old = score_of(engine)
        shutil.rmtree(repo / "tickets")
        poll(engine)
        gone = repo.rename(repo.with_name("gone"))
        for _ in range(polls_between):
            poll(engine)
        shutil.copytree(gone, repo)
        poll(engine)
        assert score_of(engine) == old
        poll(engine)
        assert "tickets" not in engine.catalog.routes


def test_a_release_outlasts_its_file_while_the_repository_changes(repo, checkpoints):
    export_to(repo, checkpoints["stars"], name="tickets")
    roll_back(Repository(repo), "tickets")
    with open_engine(repo, poll_interval=0) as engine:
        old = score_of(engine)
        (repo / "tickets" / RELEASE_FILE).unlink()
        for step in "ab":
            (repo / "tickets/2" / step).touch()
            poll(engine)
            assert score_of(engine) == old != approx(STARS)
        poll(engine)
        assert score_of(engine) == approx(STARS)


def test_a_closed_folder_does_not_hasten_another_models_removal(repo, monkeypatch):
    versions, names = Repository.versions, Repository.names

    def closed_to_other(self, name):
        if name == "other":
            raise PermissionError(name)
        return versions(self, name)

    with open_engine(repo, poll_interval=0) as engine:
        old = score_of(engine)
        monkeypatch.setattr(Repository, "versions", closed_to_other)
        monkeypatch.setattr(Repository, "names", lambda self: [*names(self), "other"])
        shutil.rmtree(repo / "tickets")
        poll(engine)
        assert score_of(engine) == old
