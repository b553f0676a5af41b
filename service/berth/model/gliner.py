"""GLiNER's span head, in a form that costs one pass for each word, and not one for each span.

The head scores a span as `out(relu(start(first word) + end(last word))) @ label`. Moving `out` to
the label's side leaves only the sum and a dot product to do for each span, which the task does.
So a pick's output is `[start | end | label @ out.weight | label @ out.bias]`.
"""

from dataclasses import replace

import numpy as np

from berth.model.families.base import Family
from berth.model.spec import Branches, Encoder, Floats, Head, Linear, Lstm, Role, Step

_SPANS = "span_rep_layer.span_rep_layer."


def gliner_encoder(family: Family, width: int, lstm_layers: int, span_mode: str) -> Encoder:
    """Builds the encoder with GLiNER's span head.

    The head reads each label's token and each word's first token. The words are marked.
    """
    projection: tuple[Step, ...] = ()
    if width != family.hidden:
        layer = family.linear("token_rep_layer.projection", width)
        projection = (replace(layer, role=Role.FFN_UP),)
    inner, out = _span_layers(family, width, span_mode)
    ends = []
    for index, side in enumerate(("start", "end")):
        size = (2 if span_mode == "marker" else 4) * width
        up, down = _mlp(family, f"{_SPANS}project_{side}", width, size)
        half = inner.weight[:, index * width : (index + 1) * width].copy()
        own = Linear(f"span {side}", half, None if index else inner.bias, role=Role.FFN_UP)
        ends.append(Head((up, replace(down, activation="relu"), replace(own, input_floor=0.0))))
    assert out.bias is not None
    folded = Linear("span label", np.vstack([out.weight.T, out.bias]), role=Role.FFN_UP)
    labels = Head((*_mlp(family, "prompt_rep_layer", width, 4 * width), folded))
    lstms = (_lstm(family, index, width) for index in range(lstm_layers))
    words = Head((*lstms, Branches(tuple(ends))))
    return _without_token_types(
        family.encoder(Head((*projection, Branches((words, labels))), "masks"))
    )


def output_width(width: int, span_mode: str) -> int:
    return 3 * (2 if span_mode == "marker" else 4) * width + 1


def _span_layers(family: Family, width: int, span_mode: str) -> tuple[Linear, Linear]:
    """The two layers that read a span's start and end, side by side."""
    name = f"{_SPANS}out_project"
    if span_mode == "marker":  # This mode has only the second layer. Its input is never negative.
        identity = Linear("identity", np.eye(2 * width, dtype=np.float32))
        return identity, family.linear(name, width, 2 * width)
    return family.linear(f"{name}.0", 4 * width, 2 * width), family.linear(
        f"{name}.3", width, 4 * width
    )


def _mlp(family: Family, name: str, width: int, inner: int) -> tuple[Linear, Linear]:
    up = family.linear(f"{name}.0", inner, width, activation="relu")
    down = family.linear(f"{name}.3", width, inner)
    return replace(up, role=Role.FFN_UP), replace(down, role=Role.FFN_DOWN, input_floor=0.0)


def _lstm(family: Family, index: int, width: int) -> Lstm:
    size = width // 2

    def read(name: str, *inputs: int) -> Floats:
        """Reads both directions, and reorders torch's gates (i, f, c, o) to ONNX's (i, o, f, c)."""
        names = (f"rnn.lstm.{name}_l{index}{side}" for side in ("", "_reverse"))
        both = np.stack([family.weights.read(own, 4 * size, *inputs) for own in names])
        gates = np.split(both, 4, axis=1)
        return np.concatenate([gates[at] for at in (0, 3, 1, 2)], axis=1)

    bias = read("bias_ih") + read("bias_hh")
    return Lstm(f"lstm {index}", read("weight_ih", width), read("weight_hh", size), bias)


def _without_token_types(encoder: Encoder) -> Encoder:
    """Embeds marked words with token type 0, the only type that the model was trained on."""
    if not (table := encoder.embeddings.segments):
        return encoder
    segments = replace(table, weight=table.weight[[0, 0]])
    return replace(encoder, embeddings=replace(encoder.embeddings, segments=segments))
