"""transformers' Trainer, set up for one run. The loop is the Trainer's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from berth.errors import BerthError, first_line
from berth.evaluation.examples import Metrics
from berth.tasks.logits import Logits
from berth.training.callbacks import Epochs, Progress, Saving
from berth.training.options import EPOCHS, LEARNING_RATE, RunOptions
from berth.training.run_folder import RunFolder
from berth.training.training_set import Batch, TrainingSet


class _OneDevice(transformers.TrainingArguments):
    """Limits training to one GPU. The Trainer would use all, and multiply the batch size."""

    @property
    def n_gpu(self) -> int:
        return min(1, int(super().n_gpu))


class Trainer(transformers.Trainer):
    def __init__(
        self,
        model: Any,
        dataset: TrainingSet,
        options: RunOptions,
        output: RunFolder,
        tokenized: Any,
    ) -> None:
        self._dataset, self._output = dataset, output
        settings = {
            "num_train_epochs": options.epochs or EPOCHS,
            "per_device_train_batch_size": dataset.batch_size,
            "learning_rate": options.learning_rate or LEARNING_RATE,
            "warmup_steps": 0.1,
            "weight_decay": 0.01,
            "seed": options.seed,
            "save_strategy": "no",
            "save_total_limit": 2,  # One stays complete while the next is written.
            "logging_strategy": "no",
            "logging_nan_inf_filter": False,
            "report_to": "none",
            "disable_tqdm": True,
            "remove_unused_columns": tokenized is not None,
            "dataloader_pin_memory": torch.cuda.is_available(),
        }
        try:
            arguments = _OneDevice(str(output.work), **{**settings, **(options.arguments or {})})
        except (TypeError, ValueError) as error:
            raise BerthError(f"arguments: {first_line(error)}") from error
        # The Trainer refuses an optimizer whose parameters are on another device.
        model.to(arguments.device)
        super().__init__(
            model,
            arguments,
            train_dataset=dataset if tokenized is None else tokenized,
            eval_dataset=dataset,  # `evaluate` scores its held-out part.
            data_collator=options.data_collator or dataset.collate,
            optimizers=(options.optimizer(model) if options.optimizer else None, None),
            callbacks=[Epochs(dataset), Progress(), Saving(output), *options.callbacks],
        )
        self.remove_callback(transformers.PrinterCallback)

    def compute_loss(self, model: Any, inputs: Batch, *others: Any, **named: Any) -> Any:
        with _only_masks(self.model, inputs):
            return super().compute_loss(model, inputs, *others, **named)

    def score(self) -> Metrics:
        """What `berth evaluate` would say of the model as it is now, on the held-out rows."""
        return self._dataset.score(self.run)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Scores the held-out rows, for a caller's `eval_strategy` and its callbacks."""
        metrics = {f"eval_{k}": v for k, v in self.score().items() if isinstance(v, float)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    @torch.no_grad()
    def run(self, batch: Batch) -> Logits:
        model: Any = self.model
        inputs = {name: tensor.to(self.args.device) for name, tensor in batch.items()}
        with _only_masks(model, inputs):
            output = model.eval()(**inputs, return_dict=True)
        if "start_logits" in output:
            output.logits = torch.stack([output.start_logits, output.end_logits], dim=-1)
        logits: Logits = output.logits.float().cpu().numpy()
        return logits

    def _save_checkpoint(self, *given: Any, **named: Any) -> None:
        with writing_to(self._output):
            super()._save_checkpoint(*given, **named)


@contextmanager
def writing_to(output: RunFolder) -> Iterator[None]:
    """Reports write failures. Neither safetensors nor torch raises `OSError` on a full disk."""
    try:
        yield
    except (SafetensorError, RuntimeError, OSError) as error:
        raise BerthError(
            f"cannot write to {output.folder}: {first_line(error)}\nMake room, and add --resume."
        ) from error


@contextmanager
def _only_masks(model: Any, inputs: Batch) -> Iterator[None]:
    """Takes `mask_positions` out of `inputs`, and shows the head only those tokens.

    Logits over the vocabulary for all the others would be the largest tensor by far.
    """
    if (positions := inputs.pop("mask_positions", None)) is None:
        yield
        return

    def gather(_module: Any, _inputs: Any, output: Any) -> Any:
        states = output[0].take_along_dim(positions[..., None], dim=1)
        if isinstance(output, tuple):
            return (states, *output[1:])
        output["last_hidden_state"] = states
        return output

    with model.base_model.register_forward_hook(gather):
        yield
