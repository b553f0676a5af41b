"""Scoring in bulk from Python: pickled models, Arrow inputs, and the docs' recipe for Ray Data."""

import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import berth
from tests.support.commands import rounded
from tests.support.serving import export_to

TEXTS = ["The ferry left at dawn.", "", "Où est la clé ?", "The ferry left at dawn."]
PAIRS = [{"text": text, "text_pair": "the mat"} for text in TEXTS]
NOT_UTF8 = pa.array([b"a", b"\xff"]).view(pa.string())


@pytest.fixture(scope="module")
def topics(tiny_repo):
    with berth.load("topics", repo=tiny_repo) as model:
        yield model


@pytest.fixture
def own_repo(tiny_repo, repo):
    shutil.copytree(tiny_repo / "topics", repo / "topics")
    return repo


def test_another_process_gets_the_same_version_or_a_clear_error(own_repo, checkpoints, monkeypatch):
    monkeypatch.chdir(own_repo.parent)
    with berth.load("topics", repo=own_repo.name, threads=1) as model:
        monkeypatch.chdir(own_repo)
        export_to(own_repo, checkpoints["nli"], name="other")
        shutil.copytree(own_repo / "other/1", own_repo / "topics/2")
        assert len(pickle.dumps(model)) < 2000
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            answers = pool.apply_async(model.predict, [TEXTS]).get(120)
            assert rounded(answers) == rounded(model.predict(TEXTS))
            shutil.rmtree(own_repo / "topics/1")
            with pytest.raises(
                berth.BerthError, match=r"cannot reopen the pickled topics@1.*Versions: 2"
            ):
                pool.apply_async(model.predict, [TEXTS]).get(120)
        (own_repo / "topics/2").rename(own_repo / "topics/1")
        with pytest.raises(berth.BerthError, match="another model is there now"):
            pickle.loads(pickle.dumps(model)).predict(TEXTS)


def test_a_copy_loads_once_and_has_a_life_of_its_own(tiny_repo):
    with berth.load("topics", repo=tiny_repo) as model:
        copy, expected = pickle.loads(pickle.dumps(model)), rounded(model.predict(TEXTS))
    with pytest.raises(berth.BerthError, match="closed"):
        pickle.dumps(model)
    with pickle.loads(pickle.dumps(copy)) as copy, ThreadPoolExecutor(4) as threads:
        assert (repr(copy), copy.labels) == (repr(model), model.labels)
        assert len(set(threads.map(lambda _: copy._open(), range(4)))) == 1
        assert rounded(copy.predict(TEXTS)) == expected
    with pytest.raises(berth.BerthError, match="closed"):
        copy.predict(TEXTS)


def test_a_source_is_exported_again_where_there_is_no_cache(checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BERTH_CACHE_DIR", str(cache := tmp_path / "cache"))
    shutil.copytree(checkpoints["topics"], "mine")
    with berth.load("./mine") as model:
        pickled, expected = pickle.dumps(model), rounded(model.predict(TEXTS))
    shutil.rmtree(cache)
    monkeypatch.chdir(checkpoints["topics"])
    with pickle.loads(pickled) as copy:
        assert rounded(copy.predict(TEXTS)) == expected
    shutil.rmtree(tmp_path / "mine")
    with pickle.loads(pickled) as copy:
        assert rounded(copy.predict(TEXTS)) == expected
    shutil.rmtree(cache)
    with pytest.raises(berth.BerthError, match=f"needs {tmp_path}/mine to be"):
        pickle.loads(pickled).predict(TEXTS)


@pytest.mark.parametrize(
    ("arrow", "plain"),
    [
        (pa.array(TEXTS), TEXTS),
        (pa.array(TEXTS, pa.large_string()), TEXTS),
        (pa.array(TEXTS, pa.string_view()), TEXTS),
        (pa.array([None, *TEXTS]).dictionary_encode()[1:], TEXTS),
        (pa.chunked_array([TEXTS[:1], [], TEXTS[1:]]).dictionary_encode(), TEXTS),
        (pa.table({"text": TEXTS}), TEXTS),
        (pa.array(PAIRS), PAIRS),
        (pa.Table.from_pylist(PAIRS), PAIRS),
        (pa.RecordBatch.from_pylist(PAIRS), PAIRS),
        (pa.chunked_array([], pa.string()), []),
        (pa.Table.from_pylist(PAIRS)[:0], []),
    ],
)
def test_arrow_gives_what_a_list_gives(topics, arrow, plain):
    assert rounded(topics.predict(arrow)) == rounded(topics.predict(plain))


@pytest.mark.parametrize(
    ("arrow", "message", "index"),
    [
        (pa.chunked_array([["a"] * 300, ["b", None]]), "inputs[301] is null", 301),
        (pa.DictionaryArray.from_arrays([0, 1], ["a", None]), "inputs[1] is null", 1),
        (pa.array([PAIRS[0], None]), "inputs[1] is null", 1),
        (pa.table({"text": ["a"], "text_pair": [None]}), "inputs[0].text_pair is null", 0),
        (pa.table({"text": ["a"], "id": [7]}), "inputs[0].id: unknown field", 0),
        (pa.table([["a"], ["b"]], ["text", "text"]), "inputs: two columns", None),
        (pa.array([7]), "inputs[0]", 0),
        pytest.param(NOT_UTF8, "inputs[1]: not valid UTF-8", 1, id="bytes"),
    ],
)
def test_a_bad_row_is_named(topics, arrow, message, index):
    with pytest.raises(berth.BerthError, match=re.escape(message)) as raised:
        topics.predict(arrow)
    assert (raised.value.status, raised.value.field, raised.value.index) == (422, "inputs", index)


# With these, Ray starts afresh, stays on loopback, and asks no outside address for anything.
RAY_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its address by a route to 8.8.8.8.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",  # Each takes seconds to start.
    "DO_NOT_TRACK": "1",
}
START_RAY = """
import sys, ray
ray.init(
    "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
    object_store_memory=100 * 2**20, _temp_dir=sys.argv[1],
)
assert ray.util.get_node_ip_address() == "127.0.0.1"
"""


def test_the_docs_recipe_runs_on_a_local_ray(topics, tiny_repo, tmp_path):
    docs = (Path(__file__).parents[1] / "docs/clients.md").read_text()
    recipe = re.search(r"### Ray Data.*?```python\n(.*?)```", docs, re.DOTALL)[1]
    shutil.copytree(tiny_repo / "topics", tmp_path / "model_repo/tickets")
    texts = [None if n % 7 == 0 else f"{TEXTS[n % 3]} {n}" for n in range(60)]
    rows = pa.table({"id": range(60), "text": texts})
    (tmp_path / "tickets").mkdir()
    for start in (0, 30):
        pq.write_table(rows[start : start + 30], tmp_path / f"tickets/{start}.parquet")
    # Without this file, Ray asks three clouds' metadata services, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}

    with tempfile.TemporaryDirectory() as short, (tmp_path / "log").open("w") as log:
        driver = subprocess.Popen(
            [sys.executable, "-c", START_RAY + recipe, short],  # A socket's path has 107 bytes.
            cwd=tmp_path,
            env=env | RAY_VARIABLES | {"HOME": str(tmp_path)},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            assert driver.wait(300) == 0, (tmp_path / "log").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)

    labelled = pq.read_table(tmp_path / "labelled").sort_by("id")
    assert labelled.select(["id", "text"]).to_pylist() == rows.drop_null().to_pylist()
    expected = topics.predict([text for text in texts if text is not None])
    assert labelled["label"].to_pylist() == [result["label"] for result in expected]
    confidences = [result["confidence"] for result in expected]
    assert labelled["confidence"].to_pylist() == pytest.approx(confidences, abs=1e-5)
