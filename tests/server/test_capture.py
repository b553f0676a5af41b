"""What `--capture` writes, and what the commands make of it."""

import json
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput

from berth.training.corpus import read_corpus
from berth.training.options import TrainOptions
from tests.support.commands import command, json_lines, rounded  # noqa: F401
from tests.support.serving import run_berth, running_server, wait_until

KEY, ROUTING_KEY = "zz-api-key-0123456789", "zz-routing-key"
TEXTS = ["the news is good", "rain\nand \u2028 wind, 😀 in Oslo", '=1+1 "a" \0 match', "sport"]
PAIRS = [{"text": text, "text_pair": "the weather"} for text in TEXTS]
QUESTIONS = [{"question": "what is it", "context": text} for text in TEXTS]
# The model, its task's folder, the route, the request, and a score that must be perfect.
CASES = [
    ("topics", "classification", "classify", {"inputs": TEXTS + PAIRS}, "accuracy"),
    ("tags", "classification", "classify", {"inputs": TEXTS}, "micro_f1"),
    ("nli", "zero_shot", "zero-shot", {"inputs": TEXTS, "labels": ["a", "b"]}, "accuracy"),
    ("score", "regression", "regress", {"inputs": PAIRS}, "pearson"),
    ("entities", "token_classification", "entities", {"inputs": TEXTS}, "f1"),
    ("answers", "question_answering", "answer", {"inputs": QUESTIONS}, "exact_match"),
    ("masks", "fill_mask", "fill-mask", {"inputs": [f"{t} [MASK]" for t in TEXTS]}, "rows"),
    ("vectors", "embedding", "embed", {"inputs": TEXTS, "dimensions": 4}, None),
    ("terms", "sparse_embedding", "sparse", {"inputs": TEXTS}, None),
    ("colbert", "multi_vector_embedding", "multi-vector", {"inputs": TEXTS}, None),
]


def captured(folder):
    return [row for path in sorted(folder.rglob("*.jsonl")) for row in json_lines(path.read_text())]


def counted(server, outcome):
    lines = server.get("/metrics").text.splitlines()
    own = (x for x in lines if x.startswith("berth_captured_inputs_total") and outcome in x)
    return sum(float(line.split()[-1]) for line in own)


@pytest.fixture(scope="module")
def traffic(tiny_repo, tmp_path_factory):
    """The folder of a server that has stopped, and each model's results."""
    folder, results = tmp_path_factory.mktemp("traffic") / "captured", {}
    flags = ["--repo", tiny_repo, "--capture", folder, "--api-key", KEY]
    with running_server(*flags, umask=0) as server:
        server.headers["Authorization"] = f"Bearer {KEY}"
        server.headers["X-Berth-Routing-Key"] = ROUTING_KEY
        for model, _, route, body, _ in CASES:
            reply = server.post(
                f"/v1/{route}", json={"model": model, **body}, headers={"X-Request-ID": model}
            )
            results[model] = reply.raise_for_status().json()["results"]
        rerank = {"model": "score", "query": "news", "documents": TEXTS}
        server.post("/v2/rerank", json=rerank).raise_for_status()
        server.post("/v1/tokenize", json={"model": "topics", "inputs": "a"}).raise_for_status()
        assert server.post("/v1/classify", json={"model": "topics", "inputs": []}).is_error
        text = InferInput("text", [1], "BYTES").set_data_from_numpy(np.array(["by grpc"], object))
        with InferenceServerClient(server.grpc_address) as client:
            client.infer("stars", [text], headers={"authorization": f"Bearer {KEY}"})
        server.process.send_signal(signal.SIGTERM)  # What waits is written before it exits.
        assert server.process.wait(60) == 0
    return folder, results


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_row_holds_what_was_asked_and_answered(traffic, case):
    model, task, _, body, metric = case
    folder, results = traffic
    rows = captured(folder / model / task)
    assert [row["result"] for row in rows] == results[model]
    for index, (row, item) in enumerate(zip(rows, body["inputs"], strict=True)):
        texts = item if isinstance(item, dict) else {"text": item}
        own = {"model": model, "version": 1, "task": task, "request_id": model, "index": index}
        assert (texts | own | {"reasons": ["sample"]}).items() <= row.items()
        assert row["options"] == {name: value for name, value in body.items() if name != "inputs"}
        assert row["label"] == row["model_label"]
        assert (row["label"] is None) == (metric is None)


def test_every_transport_is_captured_and_only_what_a_model_answered(traffic):
    folder, _ = traffic
    found = {(path.parent.name, path.name) for path in folder.glob("*/*")}
    assert found == {case[:2] for case in CASES} | {("score", "rerank"), ("stars", "regression")}
    assert [row["text"] for row in captured(folder / "stars")] == ["by grpc"]
    pairs = [(row["query"], row["document"]) for row in captured(folder / "score/rerank")]
    assert pairs == [("news", text) for text in TEXTS]


def test_only_the_owner_can_read_it_and_it_holds_no_key(traffic):
    folder, _ = traffic
    for path in [folder, *folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert path.is_dir() or "zz-" not in path.read_text()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_predict_and_evaluate_read_it_as_it_is(traffic, command, caplog, case):  # noqa: F811
    model, task, _, body, metric = case
    folder = traffic[0] / model / task
    flags = {"nli": ["--labels=a,b"], "vectors": ["--dimensions=4"]}.get(model, [])
    rows = json_lines(command("predict", model, folder, *flags).stdout)
    assert len(rows) == len(body["inputs"])
    for row in rows:
        assert {name: row[f"pred_{name}"] for name in row["result"]} == rounded(row["result"])
    assert "as captured" not in caplog.text
    if metric:
        report = json.loads(command("evaluate", model, folder, "--json", *flags).stdout)
        assert report[metric] == (len(rows) if metric == "rows" else pytest.approx(1, abs=1e-3))
        assert report["model_labelled"] == report["rows"] == len(rows)
        assert caplog.text.count(f"labels are the answers of {model}@1, as captured") == 1


def test_compare_reads_reranked_pairs_and_embedded_texts(traffic, command):  # noqa: F811
    for model, task in (("score", "rerank"), ("vectors", "embedding")):
        done = command("compare", model, model, traffic[0] / model / task, "--json")
        assert json.loads(done.stdout).items() >= {"rows": 4, "changed": 0}.items()


@pytest.mark.parametrize(("model", "task"), [CASES[i][:2] for i in (3, 5, 6)])
def test_training_reads_it_as_it_is(traffic, caplog, model, task):
    options = TrainOptions(task=task, epochs=1, learning_rate=1e-3)
    corpus = read_corpus(traffic[0] / model / task, 0.25, options, {})
    assert (len(corpus.training.examples), len(corpus.held_out.examples)) == (3, 1)
    assert f"4 of the 4 labels are the answers of {model}@1" in caplog.text


def test_predict_writes_a_models_folder_to_one_file(traffic, command, tmp_path):  # noqa: F811
    command("predict", "tags", traffic[0] / "tags", "--output", tmp_path / "scored.jsonl")
    assert [row["text"] for row in json_lines((tmp_path / "scored.jsonl").read_text())] == TEXTS
    assert stat.S_IMODE((tmp_path / "scored.jsonl").stat().st_mode) == 0o600


def test_teis_own_scores_and_token_ids_give_no_wrong_row(tiny_repo, tmp_path):
    with running_server("--repo", tiny_repo, "--capture", tmp_path) as server:
        for model in ("tags", "topics"):
            body = {"inputs": "the news", "raw_scores": True}
            server.post(f"/models/{model}/predict", json=body).raise_for_status()
        server.post("/models/vectors/embed", json={"inputs": [[2, 5, 3], "a"]}).raise_for_status()
        wait_until(lambda: counted(server, "written") == 3)
        assert counted(server, "dropped") == 0
    tags, topics, vector = captured(tmp_path)
    assert (tags["label"], topics["label"]) == (None, topics["result"]["label"])
    assert vector["text"] == "a"


def test_workers_and_restarts_share_one_bound(tiny_repo, tmp_path):
    flags = ["--repo", tiny_repo, "--model=topics", "--capture", tmp_path, "--capture-max-size=1MB"]

    def send(number):  # On a connection of its own, so that both workers get some.
        body = {"inputs": [f"{number} {index} {' ' * 5000}" for index in range(8)]}
        server.post("/v1/classify", json=body, headers={"Connection": "close"}).raise_for_status()

    for workers, first in ((2, 0), (1, 40)):
        with running_server(*flags, "--workers", workers) as server:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(send, range(first, first + 40)))
            wait_until(lambda: counted(server, "written") == 320)
        assert 800_000 < sum(path.stat().st_size for path in tmp_path.rglob("*.jsonl")) <= 10**6
        numbers = {int(row["text"].split()[0]) for row in captured(tmp_path)}
        assert min(numbers) >= first
    assert 79 in numbers


def test_a_folder_that_cannot_be_made_stops_the_start(tiny_repo, tmp_path):
    (tmp_path / "file").touch()
    done = run_berth("serve", "--repo", tiny_repo, "--http-port=0", "--capture", tmp_path / "file")
    assert done.returncode == 1
    assert f"--capture: cannot write to the folder {tmp_path / 'file'}: it is a file" in done.stderr
