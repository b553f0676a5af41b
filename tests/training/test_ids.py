"""What the model is shown in training."""

import asyncio

import pytest
import torch
import transformers

from berth.exporter.sources.checkpoint import open_checkpoint
from tests.support.checkpoints import SENTENCES, make_checkpoint
from tests.support.faults import Tap
from tests.support.serving import ask, open_engine
from tests.training.made_up import rows, verse

AWKWARD = [*SENTENCES, "", "  The  KEY\n\n🙂 ", "tide " * 100]


class Watcher(transformers.TrainerCallback):
    """Keeps each row that reaches the model in training, without its padding."""

    def __init__(self):
        self.epochs = []

    def on_train_begin(self, args, state, control, model, **_):
        self._hook = model.register_forward_pre_hook(self._note, with_kwargs=True)

    def on_epoch_begin(self, *_, **__):
        self.epochs.append([])

    def on_train_end(self, *_, **__):
        self._hook.remove()

    def _note(self, model, _, inputs):
        self.epochs[-1] += unpadded({k: v for k, v in inputs.items() if torch.is_tensor(v)})


def unpadded(tensors):
    per_token = {"input_ids", "token_type_ids", "attention_mask"}
    return [
        {
            name: (values[index][mask == 1] if name in per_token else values[index]).tolist()
            for name, values in tensors.items()
            if values.ndim
        }
        for index, mask in enumerate(tensors["attention_mask"])
    ]


def tokenizer_of(folder):
    return open_checkpoint(folder).tokenizer.for_task("classification")


def ids_of(seen):
    return sorted((row["input_ids"], row.get("token_type_ids")) for row in seen)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "classification"),
        ("roberta", "question_answering"),
        ("xlm-roberta", "classification"),
        ("roberta", "token_classification"),
    ],
)
def test_training_and_serving_see_the_same_ids(train, tmp_path, out, repo, family, task):
    source = make_checkpoint(
        tmp_path / "source", family, None, vocabulary_only=True, num_hidden_layers=1
    )
    if task == "classification":
        inputs = [{"text": text} for text in AWKWARD]
        inputs += [{"text": a, "text_pair": b} for a, b in zip(AWKWARD, AWKWARD[::-1], strict=True)]
        data = [{**item, "label": n % 2} for n, item in enumerate([*inputs, {"text": "apart"}])]
    elif task == "token_classification":
        inputs = [text for text in [*AWKWARD, "\n\n".join(SENTENCES), "🙂é" * 30] if text]
        span = {"start": 2, "end": 5, "label": "X"}
        data = [{"text": text, "entities": [span]} for text in [*inputs, "apart"]]
    else:
        inputs = [{"question": SENTENCES[1], "context": text} for text in AWKWARD if text]
        data = [{**i, "answers": []} for i in [*inputs, {"question": "a", "context": "apart"}]]
    watcher = Watcher()
    options = {"task": task, "max_length": 32, "name": "mine", "callbacks": [watcher]}
    train(data[:-1], source, held_out=data[-1:], **options)

    served = []
    with open_engine(repo) as engine:
        Tap(engine.catalog.find("mine"), lambda feeds, _: served.extend(unpadded(feeds)))
        cutting = {"overflow": "truncate"} if task == "classification" else {}  # As training does.
        asyncio.run(ask(engine, "mine", inputs, **cutting))
    assert len(served) >= len(inputs)
    assert ids_of(watcher.epochs[0]) == ids_of(served)
    assert tokenizer_of(out).to_str() == tokenizer_of(source).to_str()


def test_a_long_text_is_read_whole_with_other_masks_in_each_epoch(train, base):
    text = " ".join(f"{n} {row['text']}" for n, row in enumerate(rows(verse, 12)))
    watcher = Watcher()
    options = {"task": "fill_mask", "max_length": 42, "epochs": 2, "callbacks": [watcher]}
    train([{"text": text}], held_out=[{"text": "the key"}], **options)

    tokenizer = tokenizer_of(base)
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    for seen in watcher.epochs:
        assert sum(len(row["input_ids"]) - 2 for row in seen) == len(ids)
        assert max(len(row["input_ids"]) for row in seen) <= 42
        targets = sum(label >= 0 for row in seen for label in row["labels"])
        masks = sum(row["input_ids"].count(tokenizer.token_to_id("[MASK]")) for row in seen)
        assert targets == pytest.approx(0.15 * len(ids), rel=0.1)
        assert 0.6 * targets < masks < targets
    first, second = map(ids_of, watcher.epochs)
    assert not any(row in second for row in first)


def test_the_held_out_masks_stay_as_they_are(train):
    def frozen(model):
        return torch.optim.SGD(model.parameters(), lr=0)

    held_out = [*rows(verse, 5, seed=1), {"text": "the [MASK] sat", "label": "cat"}]
    report = train(rows(verse, 5), task="fill_mask", held_out=held_out, optimizer=frozen)
    assert report["after"] == report["before"]


@pytest.mark.parametrize(
    ("context", "answer", "learnt"),
    [
        ("the cat sat " * 9 + "old harbour" + " on it" * 9, "old harbour", ["old harbour"]),
        ("cat sat at dawn", "at", ["at"]),
        ("cat sat at dawn", {"text": " cat ", "answer_start": 1}, ["cat"]),
        ("cat sat at dawn", {"text": "at", "answer_start": 1}, ["cat"]),
        ("cat sat at dawn", ["key", "dawn"], ["dawn"]),
        ("sky " * 20, "sky " * 13, [" ".join(["sky"] * 12)]),
        ("the cat sat " * 9, [], []),
    ],
)
def test_only_windows_that_hold_the_answer_point_at_it(train, base, context, answer, learnt):
    watcher = Watcher()
    train(
        [{"question": "where", "context": context, "answers": answer}],
        held_out=[{"question": "where", "context": "apart", "answers": []}],
        task="question_answering",
        max_length=16,
        callbacks=[watcher],
    )
    decode = tokenizer_of(base).decode
    spans = {
        decode(row["input_ids"][row["start_positions"] : row["end_positions"] + 1])
        for row in watcher.epochs[0]
    }
    assert sorted(spans - {""}) == learnt
    assert ("" in spans) == (len(context) > 40)
