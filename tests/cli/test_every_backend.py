"""`predict`, `evaluate` and `berth.load` give the same answers wherever the model runs."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

import berth
from berth.errors import BerthError
from tests.support.checkpoints import SENTENCES
from tests.support.commands import json_lines, write_json_lines
from tests.support.serving import predictor
from tests.support.triton import Triton, install_backends, needs_nvidia_wheels


@pytest.fixture(scope="module")
def triton(tiny_repo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    only = ["--model-control-mode=explicit", "--load-model=score", "--load-model=masks"]
    server = Triton(install_backends(folder / "backends"), tiny_repo, folder / "log", *only)
    try:
        yield {"backend": "triton", "triton_url": server.start().url}
    finally:
        server.kill()


@pytest.fixture(
    params=[
        "auto",
        "onnxruntime",
        "openvino",
        "torch",
        pytest.param("triton", marks=needs_nvidia_wheels),
    ]
)
def where(request):
    name = request.param
    if name == "torch":
        return {"backend": name, "device": "cpu"}
    return request.getfixturevalue(name) if name == "triton" else {"backend": name}


def test_each_gives_the_engines_answers(command, engine, tiny_repo, where):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in where.items()]
    scores = [result["score"] for result in predictor(engine, "score")(SENTENCES)]
    rows = [{"text": text, "score": score} for text, score in zip(SENTENCES, scores, strict=True)]
    file = write_json_lines(Path("rows.jsonl"), rows)

    predicted = json_lines(command("predict", "score", file, *flags).stdout)
    assert [row["pred_score"] for row in predicted] == approx(scores, abs=1e-4)
    with berth.load("score", repo=tiny_repo, **where) as model:
        assert [result["score"] for result in model.predict(SENTENCES)] == approx(scores, abs=1e-4)

    def evaluate(name, *flags):
        return json.loads(command("evaluate", name, file, "--json", *flags).stdout)

    assert evaluate("score", *flags)["pearson"] == approx(1, abs=1e-3)
    compared = json.loads(command("compare", "score@1", "score", file, "--json", *flags).stdout)
    assert (compared["b"]["metrics"]["pearson"], compared["changed"]) == (approx(1, abs=1e-3), 0)
    # Masks are scored beside the scheduler.
    assert evaluate("masks", *flags)["perplexity"] == approx(evaluate("masks")["perplexity"], 1e-3)


@needs_nvidia_wheels
def test_triton_runs_a_source_only_if_it_is_deployed(triton, tiny_repo, checkpoints, tmp_path):
    with berth.load(checkpoints["score"], repo=tiny_repo, **triton) as model:
        assert len(model.predict(SENTENCES)) == len(SENTENCES)
    candidate = shutil.copytree(checkpoints["stars"], tmp_path / "score")
    with pytest.raises(BerthError, match="--backend triton runs only what is in"):
        berth.load(candidate, repo=tiny_repo, **triton)
