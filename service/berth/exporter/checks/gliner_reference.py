"""A GLiNER model in transformers and plain torch, with the outputs of Berth's graph."""

from typing import Any

import torch
from torch.nn import functional

from berth.backends.base import Feeds, Floats
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.gliner import GlinerConfig
from berth.exporter.sources.torch_models import encoder_with

_SPANS = "span_rep_layer.span_rep_layer."


class TorchGliner:
    """The reference GLiNER model. It runs one sequence at a time, with no padding."""

    def __init__(self, checkpoint: Checkpoint, settings: GlinerConfig) -> None:
        self._weights = {name: torch.tensor(a) for name, a in checkpoint.weights.read_all().items()}
        self._encoder = encoder_with(checkpoint.config, self._weights)
        self._is_marker, self._lstm = settings.span_mode == "marker", None
        if layers := settings.num_rnn_layers:
            width = settings.hidden_size
            self._lstm = torch.nn.LSTM(width, width // 2, layers, bidirectional=True)
            names = self._lstm.state_dict()
            self._lstm.load_state_dict({name: self._weights[f"rnn.lstm.{name}"] for name in names})

    @torch.inference_mode()
    def run(self, feeds: Feeds) -> Floats:
        [picks] = feeds["mask_positions"]
        states = self._encoder(torch.from_numpy(feeds["input_ids"])).last_hidden_state[0, picks]
        if "token_rep_layer.projection.weight" in self._weights:
            states = self._linear("token_rep_layer.projection", states)
        words, is_word = states, torch.from_numpy(feeds["token_type_ids"][0, picks] == 1)
        if self._lstm:
            words = torch.zeros_like(states)
            if is_word.any():
                words[is_word] = self._lstm(states[is_word])[0]
        start, end = (
            self._mlp(f"{_SPANS}project_{side}", words).relu() for side in ("start", "end")
        )
        start, end = torch.hstack([start, 0 * end]), torch.hstack([0 * start, end])
        out = f"{_SPANS}out_project"
        if not self._is_marker:
            start = self._linear(f"{out}.0", start)
            end, out = end @ self._weights[f"{out}.0.weight"].T, f"{out}.3"
        labels = self._mlp("prompt_rep_layer", states)
        by_label = labels @ self._weights[f"{out}.weight"], labels @ self._weights[f"{out}.bias"]
        output: Floats = torch.column_stack([start, end, *by_label])[None].numpy()
        return output

    def _linear(self, name: str, x: Any) -> torch.Tensor:
        return functional.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _mlp(self, name: str, x: Any) -> torch.Tensor:
        return self._linear(f"{name}.3", self._linear(f"{name}.0", x).relu())
