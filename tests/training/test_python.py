"""What `berth.train` hands through to the Trainer."""

import logging

import numpy as np
import pytest
import torch
import transformers

from berth.errors import BerthError
from tests.training.made_up import TOPICS, rows, topic, verse


class Spy(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, optimizer, train_dataloader, **_):
        self.arguments, self.optimizer = args, optimizer.optimizer
        self.dataset, self.threads = train_dataloader.dataset, torch.get_num_threads()


class Own(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index % len(self)]


def test_a_callers_dataset_optimizer_and_callbacks(train, base):
    tokenizer, labels, spy = transformers.AutoTokenizer.from_pretrained(base), list(TOPICS), Spy()
    dataset = Own(
        [
            {**tokenizer(row["text"]), "labels": labels.index(row["label"])}
            for row in rows(topic, 128)
        ]
    )
    with pytest.raises(BerthError, match="Give held_out"):
        train(dataset, labels=labels)
    report = train(
        dataset,
        held_out=rows(topic, 30, seed=1),
        labels=labels,
        epochs=5,
        optimizer=lambda model: torch.optim.Adamax(model.parameters(), lr=0.02),
        callbacks=[spy],
    )
    assert spy.dataset is dataset
    assert type(spy.optimizer) is torch.optim.Adamax
    assert report["before"]["accuracy"] < 0.9 <= report["after"]["accuracy"]


def test_a_tokenized_dataset_is_masked_unless_it_has_a_collator(train, base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    dataset = [tokenizer(row["text"]) for row in rows(verse, 16)]
    options = {"task": "fill_mask", "held_out": rows(verse, 4, seed=1), "epochs": 3}
    report = train(dataset, **options)
    assert report["after"]["perplexity"] < report["before"]["perplexity"]

    sizes, masking = [], transformers.DataCollatorForLanguageModeling(tokenizer)
    options |= {"output": tmp_path / "other", "batch_size": 16}
    train(dataset, data_collator=lambda rows: sizes.append(len(rows)) or masking(rows), **options)
    assert sizes == [16] * 3


def test_rows_may_hold_numpy_values_under_any_names(train):
    data = Own([{"body": f"{n}", "y": np.int64(n % 2)} for n in range(20)])
    report = train(data, labels=["no", "yes"], columns={"text": "body", "label": "y"})
    assert (report["rows"], list(report["after"]["per_label"])) == (18, ["no", "yes"])


def test_early_stopping_sees_the_held_out_metrics(train):
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    report = train(
        epochs=50,
        learning_rate=1e-9,
        callbacks=[transformers.EarlyStoppingCallback()],
        arguments={
            **each_epoch,
            "metric_for_best_model": "accuracy",
            "load_best_model_at_end": True,
        },
    )
    assert report["steps"] == 6


def test_progress_threads_and_no_reporting(train, monkeypatch, caplog, capsys):
    monkeypatch.setattr("berth.training.run.usable_cores", lambda: 1)
    torch.set_num_threads(3)
    with caplog.at_level(logging.INFO, "berth"):
        train(callbacks=[spy := Spy()])
    assert (spy.threads, torch.get_num_threads()) == (1, 3)
    assert (spy.arguments.report_to, spy.arguments.push_to_hub) == ([], False)
    assert "Step 3 of 3, epoch 1.0: loss" in caplog.text
    assert capsys.readouterr().out == ""


def test_the_export_goes_to_the_repository_that_the_variable_names(train, tmp_path, monkeypatch):
    monkeypatch.setenv("BERTH_REPO", str(tmp_path / "named"))
    assert train(name="topics", repo=None, epochs=0.1)["model"] == "topics@1"
    assert (tmp_path / "named/topics/1").is_dir()
