import gc
import shlex

import pytest
import torch
from typer.testing import CliRunner

import berth
from berth.cli.app import make_app
from tests.support.checkpoints import make_checkpoint
from tests.training.made_up import QUICK, rows, topic


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and on a busy machine they wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def short_collections():
    """The Trainer collects garbage in each run, which with torch loaded outlasts the training."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """An encoder with no head."""
    return make_checkpoint(tmp_path_factory.mktemp("base"), task=None, num_hidden_layers=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train(base, out, repo):
    def train(data=None, source=base, **options):
        usual = {"task": "classification", "output": out, "repo": repo, **QUICK}
        return berth.train(source, rows(topic, 40) if data is None else data, **usual | options)

    return train


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("berth.cli.app.log_to_terminal", lambda: None)

    def run(line):
        outcome = CliRunner().invoke(make_app(), shlex.split(line), catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        return outcome.stdout

    return run
