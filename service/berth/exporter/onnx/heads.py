"""Each task's head, and the graph that ends in it."""

from collections.abc import Callable

import numpy as np

from berth.exporter.families import ANSWER_HEAD, TOKEN_HEAD
from berth.exporter.onnx.builder import Affine, Graph, Role, Value
from berth.exporter.onnx.encoder import WORDS, Encoder
from berth.exporter.onnx.packing import LAYOUTS, Packing
from berth.exporter.onnx.pooling import after_pooling, pool
from berth.exporter.sources.checkpoint import Checkpoint
from berth.repository.manifest import Manifest

# Saved by older releases of transformers, which now makes them anew.
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")


def _sequence_logits(encoder: Encoder) -> Value:
    head, hidden = encoder.family.sequence_head, encoder.hidden
    first = encoder.encode(encoder.packing.first_positions())
    pooled = encoder.activation(head.activation)(
        encoder.g, encoder.linear(head.dense, first, hidden, hidden)
    )
    return encoder.linear(head.output, pooled, encoder.config.num_labels, hidden)


def token_logits(g: Graph, packing: Packing, x: Value, head: Affine) -> Value:
    """`[batch, sequence, outputs]`. For answers, start and end logits stack on the last axis."""
    return packing.spread(g.linear(x, head))


def _answer_logits(encoder: Encoder) -> Value:
    head = encoder.affine(ANSWER_HEAD, 2, encoder.hidden)
    return token_logits(encoder.g, encoder.packing, encoder.encode(), head)


def _tag_logits(encoder: Encoder) -> Value:
    head = encoder.affine(TOKEN_HEAD, encoder.config.num_labels, encoder.hidden)
    return token_logits(encoder.g, encoder.packing, encoder.encode(), head)


def _embedding(encoder: Encoder) -> Value:
    g, packing, modules = encoder.g, encoder.packing, encoder.checkpoint.sentence_modules
    if modules.modes == ["cls"]:
        return after_pooling(g, encoder.encode(packing.first_positions()), modules)
    return pool(g, packing.spread(encoder.encode()), encoder.inputs["attention_mask"], modules)


def _mask_logits(encoder: Encoder) -> Value:
    g, head, size = encoder.g, encoder.family.mask_head, encoder.embedding_size
    positions = encoder.inputs["mask_positions"]
    x = encoder.linear(head.dense, encoder.encode(positions), size, encoder.hidden)
    x = encoder.norm(head.norm, encoder.activation(head.activation)(g, x), size)
    shape = g.op.Concat(g.op.Shape(positions), g.integers([encoder.config.vocab_size]), axis=0)
    return g.op.Reshape(g.linear(x, _decoder(encoder)), shape)


def _decoder(encoder: Encoder) -> Affine:
    """A decoder that is tied to the word embeddings takes their name, and is stored once."""
    weights, head, words = encoder.weights, encoder.family.mask_head, encoder.words
    own_weight, own_bias = f"{head.decoder}.weight", f"{head.decoder}.bias"
    tied = encoder.config.tie_word_embeddings and own_weight not in weights
    weight = words if tied else weights.read(own_weight, *words.shape)
    bias = weights.read(own_bias if own_bias in weights else head.shared_bias, len(words))
    name = WORDS if tied or np.array_equal(weight, words) else head.decoder
    return Affine(name, weight, bias, Role.DECODER)


_HEADS: dict[str, Callable[[Encoder], Value]] = {
    "classification": _sequence_logits,
    "regression": _sequence_logits,
    "question_answering": _answer_logits,
    "fill_mask": _mask_logits,
    "token_classification": _tag_logits,
    "embedding": _embedding,
}


def build_graph(checkpoint: Checkpoint, manifest: Manifest, g: Graph) -> Graph:
    """Fill the empty graph `g`, whose class decides the precision."""
    inputs = {spec.name: g.input(spec) for spec in manifest.inputs}
    encoder = Encoder(g, checkpoint, inputs, LAYOUTS[manifest.layout])
    g.output(manifest.outputs[0], _HEADS[manifest.task](encoder))
    harmless = [*_BUFFERS, *checkpoint.family.pretraining_heads]
    if manifest.task == "embedding":  # It reads the encoder, whatever was trained on top.
        head = checkpoint.family.sequence_head
        harmless += [head.dense, head.output, ANSWER_HEAD, TOKEN_HEAD]
    checkpoint.weights.refuse_unread(harmless)
    return g
