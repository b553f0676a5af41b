"""One run: load the source, score it, train it, score it again, and save it."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

from berth.backends.cores import usable_cores
from berth.errors import BerthError, clip
from berth.exporter.manifests import manifest_of
from berth.exporter.sources.checkpoint import Checkpoint, open_checkpoint
from berth.repository.manifest import Source
from berth.tasks import heads
from berth.tasks.logits import Logits
from berth.training.corpus import Corpus, as_json_lines, digest, result_labels
from berth.training.destination import Destination
from berth.training.frozen_start import FrozenStart
from berth.training.model import choose_labels, describe, save, trainable_model
from berth.training.options import RunOptions
from berth.training.run_folder import HELD_OUT_FILE, Report, RunFolder
from berth.training.split import labels_of
from berth.training.trainer import Trainer, writing_to
from berth.training.training_set import Batch, TrainingSet

logger = logging.getLogger(__name__)

_ROWS_TRIED = 16


def run(
    folder: Path,
    source: Source,
    corpus: Corpus,
    options: RunOptions,
    output: RunFolder,
    destination: Destination | None,
) -> Report:
    identity = _identity(source, corpus, options)
    report = output.earlier(identity)
    if report and "after" in report:
        logger.info("%s is already trained", output.folder)
        return report

    checkpoint = open_checkpoint(folder)
    labels = choose_labels(checkpoint, options, corpus.labels)
    corpus = corpus.respelled(labels)
    dataset = TrainingSet(checkpoint, corpus, options)
    if destination:
        info = describe(checkpoint, options, dataset)
        destination.check_model(manifest_of(info, source, {}, "onnx"), info)
    if corpus.tokenized is not None and not options.data_collator:
        collator = _usual_collator(checkpoint, options)
        options = options.model_copy(update={"data_collator": collator})
    if labels:
        logger.info("Labels: %s", clip(", ".join(map(repr, labels)), 300))
    with _torch_set_up():
        with trainable_model(checkpoint, options, dataset) as (model, is_fitted):
            trainer = Trainer(model, dataset, options, output, corpus.tokenized)
            if saved := output.last_saved():
                logger.info("Resuming from %s", saved)
            if not report:
                logger.info("Scoring %d held-out rows", len(corpus.held_out.examples))
                report = {"source": source.id, **_sizes(corpus, dataset, options)}
                report |= {"run": identity, "before": trainer.score()}
                output.begin(report)
            # A resumed run fits the head again, since the Trainer saves only the newest weights.
            start = FrozenStart(trainer, dataset, options.seed) if is_fitted else None
            logger.info(
                "Training on %s rows, in batches of %d, on %s",
                report["rows"] or "streamed",
                trainer.args.train_batch_size,
                trainer.args.device,
            )
            steps = trainer.train(resume_from_checkpoint=str(saved) if saved else None).global_step
        # A user who sets hyperparameters always gets the fine-tuned model.
        keep_best = not (
            options.epochs or options.learning_rate or options.optimizer or options.arguments
        )
        report |= start.choose(keep_best=keep_best) if start else {"after": trainer.score()}
        report |= {"steps": steps, "device": str(trainer.args.device)}
        if labels:
            report["never_predicted"] = _never_predicted(corpus, dataset, options, trainer.run)
    with writing_to(output), output.finishing(report) as staged:
        save(model, checkpoint, dataset, staged)
        with (staged / HELD_OUT_FILE).open("w", encoding="utf-8") as file:
            file.writelines(as_json_lines(corpus.held_out.examples))
    logger.info("Saved the model to %s", output.folder)
    return report


def _identity(source: Source, corpus: Corpus, options: RunOptions) -> Report:
    """What must not change between a run and its resumption."""
    identity = {
        **options.resolved(),
        "source": source.revision,
        "data": digest(corpus.training.examples) if corpus.tokenized is None else _count(corpus),
        "held_out": digest(corpus.held_out.examples),
        "arguments": dict(options.arguments or {}),
    }
    return dict(json.loads(json.dumps(identity, default=str)))


def _sizes(corpus: Corpus, dataset: TrainingSet, options: RunOptions) -> Report:
    return {
        "task": options.task,
        "labels": corpus.labels,
        "max_length": dataset.max_length,
        "rows": _count(corpus),
        "held_out_rows": len(corpus.held_out.examples),
        "unlabelled_rows": corpus.unlabelled,
        "scored_with": dataset.featurizer.options,
    }


def _count(corpus: Corpus) -> int | None:
    rows = corpus.training.examples if corpus.tokenized is None else corpus.tokenized
    return len(rows) if isinstance(rows, Sized) else None


def _usual_collator(checkpoint: Checkpoint, options: RunOptions) -> Any:
    if options.kind.head is heads.MASK:
        return transformers.DataCollatorForLanguageModeling(checkpoint.tokenizer.reference)
    if options.is_tagger:
        return transformers.DataCollatorForTokenClassification(checkpoint.tokenizer.reference)
    return transformers.DataCollatorWithPadding(checkpoint.tokenizer.reference)


@contextmanager
def _torch_set_up() -> Iterator[None]:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, usable_cores()))  # torch counts the host's cores.
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BerthError("out of memory. Lower --batch-size or --max-length.") from error
    finally:
        torch.set_num_threads(threads)


def _never_predicted(
    corpus: Corpus, dataset: TrainingSet, options: RunOptions, run: Callable[[Batch], Logits]
) -> list[str]:
    """The labels that the model never predicts on the held-out rows.

    A label that no held-out row has is tried on its training rows instead.
    """
    labels = result_labels(corpus.labels, options)
    predicted = _labels_in(result for _, result in dataset.answers(run))
    tested = {label for example in corpus.held_out.examples for label in labels_of(example)}
    for label in set(labels) - predicted - tested:
        own = (example for example in corpus.training.examples if label in labels_of(example))
        items = list(map(dataset.featurizer.eval_item, islice(own, _ROWS_TRIED)))
        predicted |= _labels_in(dataset.results(run, items)) & {label}
    return [label for label in labels if label not in predicted]


def _labels_in(results: Iterable[Any]) -> set[str]:
    parts = (part for result in results for part in result.get("entities", [result]))
    return {label for part in parts for label in part.get("labels", [part["label"]])}
