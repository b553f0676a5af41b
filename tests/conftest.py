import gc
import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import berth  # noqa: F401  Turns telemetry off before any library is imported.

# Test processes share the cores, and torch's spare threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this as it is imported. `make test-gpu` turns it off.
os.environ.setdefault("TRITON_INTERPRET", "1")

pytest.register_assert_rewrite("tests.support")

from huggingface_hub.errors import HfHubHTTPError  # noqa: E402

from berth.exporter.checks.sample import built_in_texts  # noqa: E402
from tests.support.checkpoints import balance_labels, constant_output, make_checkpoint  # noqa: E402
from tests.support.serving import export_to, open_engine, running_server  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# It would also draw constants from the modules imported so far, which depend on the tests before.
providers.is_local_module_file = lambda _: False

LONG = {"max_position_embeddings": 514}
TINY_MODELS = {
    "topics": {"id2label": {0: "news", 1: "sport", 2: "weather"}},
    "tags": {
        "id2label": {0: "a", 1: "b", 2: "c"},
        "problem_type": "multi_label_classification",
        "edit": constant_output(4, 4, -4),
    },
    "score": {"task": "regression"},
    "stars": {"task": "regression", "edit": constant_output(4.7)},
    "answers": {"task": "question_answering", **LONG},
    "answers-bpe": {"family": "roberta", "task": "question_answering", **LONG},
    "answers-unigram": {"family": "xlm-roberta", "task": "question_answering", **LONG},
    "masks": {"task": "fill_mask"},
    "entities": {"task": "token_classification"},
    "nli": {"id2label": {0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"}},
    "vectors": {"task": "embedding"},
    "terms": {"task": "sparse_embedding"},
    "colbert": {"task": "multi_vector_embedding"},
}


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    longest = (
        "test_guides",
        "test_pretrained",
        "test_pretrained_families",
        "test_install",
        "test_builds",
        "test_arm",
        "test_parity",
        "test_traced",
    )
    items.sort(key=lambda item: item.path.stem not in longest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A mirror of the hub may lack a model. Any other failure of a `hub` test is Berth's."""
    try:
        return (yield)
    except Exception as error:
        cause = error if item.get_closest_marker("hub") else None
        while cause and not isinstance(cause, HfHubHTTPError):
            cause = cause.__cause__
        if cause and cause.response.status_code in (403, 404):
            pytest.skip(f"the hub does not give out {cause.response.url.path}")
        raise


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Or every collection walks through torch's and transformers' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test, and no process that it starts, writes to the user's cache or repository."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERTH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("BERTH_REPO", raising=False)
        patch.delenv("GLIBC_TUNABLES", raising=False)  # So that servers start as a user's do.
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {name: make_checkpoint(folder / name, **recipe) for name, recipe in TINY_MODELS.items()}


@pytest.fixture(scope="session")
def balanced(tmp_path_factory):
    """A classifier that gives the built-in sample several labels, as the int8 gate requires."""
    folder = make_checkpoint(tmp_path_factory.mktemp("checkpoint") / "balanced")
    return balance_labels(folder, built_in_texts()["opinions"])


@pytest.fixture(scope="session")
def tiny_repo(tmp_path_factory, checkpoints):
    """Shared: a test that changes a repository works on a copy."""
    root = tmp_path_factory.mktemp("tiny_repo")
    for folder in checkpoints.values():
        export_to(root, folder)
    return root


@pytest.fixture(scope="session")
def engine(tiny_repo):
    with open_engine(tiny_repo, poll_interval=0) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tiny_repo):
    with running_server("--repo", tiny_repo) as server:
        yield server


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "repo"
