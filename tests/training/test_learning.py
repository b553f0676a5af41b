"""Each task learns, and the exported model gives the figures that training reported."""

import json

import pytest
import torch

import berth
from berth.errors import BerthError
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import edit_json
from tests.support.commands import write_json_lines
from tests.training import made_up
from tests.training.made_up import rows

RUNS = {
    "one label": (made_up.topic, "--task=classification", "accuracy", 0.9),
    "many labels": (
        made_up.topics,
        "--task=classification --multi-label --epochs=8",
        "micro_f1",
        0.9,
    ),
    "scores": (made_up.price, "--task=regression", "pearson", 0.9),
    "answers": (made_up.question, "--task=question_answering --epochs=2", "exact_match", 0.9),
    "tags": (made_up.tagged, "--task=token_classification", "f1", 0.9),
    "spans": (made_up.marked, "--task=token_classification", "f1", 0.9),
    "masks": (made_up.verse, "--task=fill_mask --epochs=3", "accuracy", 0.15),
}


@pytest.mark.parametrize("kind", RUNS)
def test_it_learns_and_evaluate_agrees(run, base, out, tmp_path, kind):
    make, flags, metric, least = RUNS[kind]
    write_json_lines(tmp_path / "data.jsonl", rows(make, 160))
    shown = run(
        f"train {base} data.jsonl --output=out --name=mine --held-out=0.2 "
        f"--max-length=24 --learning-rate=0.01 --epochs=5 {flags}"
    )
    report = json.loads((out / "training.json").read_text())
    before, after = report["before"], report["after"]
    assert before[metric] < least <= after[metric]
    assert after.get("perplexity", 0) < before.get("perplexity", 10) / 5
    assert f"Before training, on {report['held_out_rows']} held-out rows" in shown

    advised = shown.rpartition("To score it again: berth ")[2]
    assert ("--allow-no-answer" in advised) == (kind == "answers")
    scored = json.loads(run(f"{advised} --json"))
    assert scored["rows"] == report["held_out_rows"]
    for name, figure in after.items():
        # Scores that differ only by rounding may change places.
        close = (
            pytest.approx(figure, rel=1e-2 if name == "spearman" else 1e-4)
            if isinstance(figure, float)
            else figure
        )
        assert scored[name] == close
    if kind == "scores":
        with berth.load("mine") as model:
            [result] = model.predict([{"text": "the old", "text_pair": "it is rain"}])
        assert result["score"] == pytest.approx(70_000, abs=5_000)


def test_a_csv_with_numbers_for_labels_reaches_a_plain_export(run, base, tmp_path):
    lines = [f"{row['text']};{n % 2},2" for n, row in enumerate(rows(made_up.topic, 20))]
    (tmp_path / "data.csv").write_text("\n".join(["Ticket;Kinds", *lines]), encoding="utf-16")
    shown = run(
        f"train {base} data.csv --task=classification --output=out --multi-label --max-length=20 "
        "--labels=z,y,x --text-column=Ticket --label-column=Kinds --encoding=utf-16 --epochs=1"
    )
    run(shown.rpartition("To publish it: berth ")[2])
    manifest = read_manifest(tmp_path / "model_repo/out/1")
    assert (manifest.labels, manifest.multi_label) == (["z", "y", "x"], True)
    assert manifest.limits.max_length == 20
    run("export out --max-length=100")
    assert read_manifest(tmp_path / "model_repo/out/2").limits.max_length == 100
    edit_json(tmp_path / "out/config.json", berth_max_length="20")
    with pytest.raises(BerthError, match="berth_max_length"):
        run("export out")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that torch can use")
@pytest.mark.parametrize(
    ("task", "kind"), [("classification", "one label"), ("fill_mask", "masks")]
)
def test_it_learns_on_the_gpu(train, task, kind):
    make, _, metric, least = RUNS[kind]
    report = train(
        rows(make, 160),
        task=task,
        epochs=8,
        max_length=24,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    )
    assert report["device"] == "cuda:0"
    assert report["before"][metric] < least <= report["after"][metric]
