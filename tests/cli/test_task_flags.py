"""The flags of `predict` and `evaluate` that come from the tasks' request models."""

import json
from unittest.mock import patch

import pytest

from berth.errors import BerthError
from berth.evaluation.scorers import SCORERS
from tests.support.commands import write_json_lines
from tests.support.serving import predictor


@pytest.mark.parametrize("name", ["predict", "evaluate"])
def test_every_released_option_is_a_flag(command, name):
    released = """top-k threshold overflow labels multi-label template query max-answer-length
        max-length allow-no-answer stride aggregation ignore-labels targets prompt-name prompt
        normalize dimensions"""
    words = command(name, "--help").stdout.split()
    assert [flag for flag in released.split() if f"--{flag}" not in words] == []


@pytest.mark.parametrize("name", ["predict", "evaluate", "compare"])
def test_only_predict_can_tokenize(command, name):
    assert ("--tokenize" in command(name, "--help").stdout.split()) == (name == "predict")


def test_a_flag_takes_the_type_of_its_option(command, engine):
    item = {"question": "Where is the key?", "context": "Ouagadougou has the key."}
    flags = ["--top-k=3", "--max-question-length=2", "--no-whole-words", "--allow-no-answer"]
    row = json.loads(
        command("predict", "answers", *(f"--{k}={item[k]}" for k in item), *flags).stdout
    )
    options = {"top_k": 3, "max_question_length": 2, "whole_words": False, "allow_no_answer": True}
    [expected] = predictor(engine, "answers")(item, **options)
    assert [a["text"] for a in row["pred_answers"]] == [a["text"] for a in expected["answers"]]
    assert row["pred_no_answer_confidence"] == pytest.approx(expected["no_answer_confidence"], 1e-4)
    assert row["pred_truncated"] is True


@patch.dict(SCORERS)  # monkeypatch would put the key back last, and messages follow the order.
def test_a_task_with_no_scorer_is_refused_by_name(command, tmp_path):
    del SCORERS["regression"]
    file = write_json_lines(tmp_path / "rows.jsonl", [{"text": "a", "score": 1}])
    with pytest.raises(BerthError, match=r"no metrics for regression\. It scores: classification"):
        command("evaluate", "score", file)
