"""The checkpoint as transformers runs it."""

from collections.abc import Iterable

import torch
from transformers.activations import ACT2FN

from berth.backends.base import Feeds, Floats
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.sentence_modules import SentenceModules
from berth.exporter.sources.splade import SpladeConfig, read_splade
from berth.exporter.sources.torch_models import load_language_model, load_model
from berth.model.spec import Branches, Linear, Norm, Step
from berth.tasks import TASKS, heads
from berth.tasks.embedding import Embedding


class TransformersModel:
    """The reference model, with an exported graph's inputs and outputs. It takes no padding."""

    def __init__(
        self, checkpoint: Checkpoint, task: str, modules: SentenceModules | None = None
    ) -> None:
        """`modules` is `TaskConfig.sentence_modules`."""
        is_splade = TASKS[task].head is heads.SPLADE
        self._modules = None if is_splade else modules
        self._splade = read_splade(checkpoint.folder) if is_splade else None
        strict = not checkpoint.family  # A family checks the weights itself.
        is_scored = TASKS[task].head is heads.SEQUENCE
        self._score = checkpoint.cross_encoder.logit_score if is_scored else None
        if is_scored and checkpoint.scoring_modules:  # transformers then runs only the encoder.
            self._modules, task = checkpoint.scoring_modules, Embedding.name
        if self._score:
            self.model = load_language_model(checkpoint.folder, checkpoint.config)
        else:
            self.model = load_model(checkpoint.folder, checkpoint.config, task, strict=strict)

    def run(self, feeds: Feeds) -> Floats:
        tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
        masks = tensors.pop("mask_positions", None)
        skipped = [0] * len(feeds["input_ids"])
        if self._modules and self._modules.vectors.skips_prompt:
            skipped = tensors.pop("token_type_ids").sum(1).tolist()
        elif self._modules and self._modules.vectors.marks_tokens:
            tensors["attention_mask"] = 1 - tensors.pop("token_type_ids")
        only_last = {"logits_to_keep": 1} if self._score else {}
        with torch.inference_mode():
            output = self.model(**tensors, **only_last, return_dict=True)
        if score := self._score:
            logits = output.logits[:, -1, [score.true_token_id]]
            if score.false_token_id is not None:
                logits = logits - output.logits[:, -1, [score.false_token_id]]
        elif self._modules:
            rows = zip(output.last_hidden_state, skipped, strict=True)
            logits = torch.stack([_embed(row, self._modules, count) for row, count in rows])
        elif self._splade:
            logits = _term_weights(output.logits, self._splade)
        elif "start_logits" in output:
            logits = torch.stack([output.start_logits, output.end_logits], dim=-1)
        elif masks is not None:
            logits = output.logits[torch.arange(len(masks))[:, None], masks]
        else:
            logits = output.logits
        array: Floats = logits.numpy()
        return array


def _term_weights(logits: torch.Tensor, config: SpladeConfig) -> torch.Tensor:
    weights = logits.relu().log1p()
    weights = weights.log1p() if config.activation_function == "log1p_relu" else weights
    return weights.sum(1) if config.pooling_strategy == "sum" else weights.amax(1)


def _embed(states: torch.Tensor, modules: SentenceModules, skipped: int) -> torch.Tensor:
    """Pools `states` and applies the later modules. Pooling omits the first `skipped` tokens."""
    states, ranks = states[skipped:], torch.arange(1.0, len(states) + 1)[skipped:]
    pooled = {
        "cls": states[0],
        "max": states.amax(0),
        "mean": states.mean(0),
        "mean_sqrt_len_tokens": states.sum(0) / len(states) ** 0.5,
        "weightedmean": ranks @ states / ranks.sum(),
        "lasttoken": states[-1],
    }
    x = torch.cat([pooled[mode] for mode in modules.modes]) if modules.modes else states
    return _after_steps(x, modules.steps)


def _after_steps(x: torch.Tensor, steps: Iterable[Step]) -> torch.Tensor:
    for step in steps:
        if isinstance(step, Linear):
            x = x @ torch.tensor(step.weight).T + torch.tensor(
                0 if step.bias is None else step.bias
            )
            x = ACT2FN[step.activation or "linear"](x)
        elif isinstance(step, Norm):
            weight, bias = torch.tensor(step.weight), torch.tensor(step.bias)
            x = torch.layer_norm(x, x.shape[-1:], weight, bias, step.epsilon)
        elif isinstance(step, Branches):
            x = torch.cat([_after_steps(x, head.steps) for head in step.heads])
        else:
            x = torch.nn.functional.normalize(x, dim=-1)
    return x
