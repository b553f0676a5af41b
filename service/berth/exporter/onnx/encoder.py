"""The encoder: embeddings, then its layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, reduce

from berth.backends.base import Floats
from berth.errors import BerthError
from berth.exporter.families import CONFIGURED
from berth.exporter.onnx import blocks
from berth.exporter.onnx.attention import attend, attend_from
from berth.exporter.onnx.builder import Affine, Graph, Role, Value
from berth.exporter.onnx.packing import Packing
from berth.exporter.sources.checkpoint import Checkpoint

WORDS = "embeddings.word_embeddings"
_POSITIONS = "embeddings.position_embeddings"
_SEGMENTS = "embeddings.token_type_embeddings"
_TASK_TYPES = "embeddings.task_type_embeddings"


class Encoder:
    """Adds a checkpoint's layers to a graph. Hidden states are packed: `[tokens, hidden]`."""

    def __init__(
        self, g: Graph, checkpoint: Checkpoint, inputs: Mapping[str, Value], layout: type[Packing]
    ) -> None:
        self.g, self.checkpoint, self.inputs = g, checkpoint, inputs
        self.config, self.family = checkpoint.config, checkpoint.family
        self.weights = checkpoint.weights
        self.hidden: int = self.config.hidden_size
        self.embedding_size: int = (
            self.config.embedding_size if self.family.projects_embeddings else self.hidden
        )
        heads = self.config.num_attention_heads
        if self.hidden % heads:
            raise BerthError(f"a hidden size of {self.hidden} cannot be split into {heads} heads.")
        self.packing = layout(g, inputs["attention_mask"], heads, self.hidden // heads)

    def encode(self, positions: Value | None = None) -> Value:
        """All real tokens' last states, or only those at `positions`, `[batch, picks]`."""
        x = self._embed()
        last = self.config.num_hidden_layers - 1
        for index in range(last):
            x = self._layer(index, x, None)
        return self._layer(last, x, positions)

    def _layer(self, index: int, x: Value, positions: Value | None) -> Value:
        g, op, names, hidden = self.g, self.g.op, self.family.layer, self.hidden
        inner = getattr(self.config, self.family.config_intermediate_size)
        at = f"{names.prefix}.{index}."
        *qkv, output = (
            self.affine(at + name, hidden, hidden, role=Role.ATTENTION)
            for name in (names.query, names.key, names.value, names.attention_output)
        )
        activation = self.activation(CONFIGURED)
        expand = self.affine(at + names.expand, inner, hidden, role=Role.EXPAND)
        contract = self.affine(at + names.contract, hidden, inner, role=Role.CONTRACT)
        contract = replace(contract, input_floor=blocks.ACTIVATION_FLOORS.get(activation))

        if positions is None:
            attended = attend(g, self.packing, x, *qkv)
        else:
            context, x = x, self.packing.pick(x, positions)
            attended = attend_from(g, self.packing, x, context, *qkv)
        x = self.norm(at + names.attention_norm, op.Add(g.linear(attended, output), x), hidden)
        fed_forward = g.linear(activation(g, g.linear(x, expand)), contract)
        return self.norm(at + names.output_norm, op.Add(fed_forward, x), hidden)

    def _embed(self) -> Value:
        g, config, gather = self.g, self.config, self.packing.gather
        ids, size = self.inputs["input_ids"], self.embedding_size
        if self.family.positions_follow_padding:
            positions = blocks.positions_after_padding(g, ids, config.pad_token_id)
        else:
            positions = blocks.positions_from_zero(g, ids)

        terms = [g.lookup(WORDS, self.words, gather(ids))]
        if self.family.has_segments:
            given = self.inputs.get("token_type_ids")
            table = self._table(_SEGMENTS, config.type_vocab_size)
            segments = None if given is None else gather(given)
            terms.append(blocks.segment_embedding(g, _SEGMENTS, table, segments))
        table = self._table(_POSITIONS, config.max_position_embeddings)
        terms.append(g.lookup(_POSITIONS, table, gather(positions)))
        if self.family.has_task_types and config.use_task_id:
            table = self._table(_TASK_TYPES, config.task_type_vocab_size)
            terms.append(blocks.segment_embedding(g, _TASK_TYPES, table, None))

        x = self.norm("embeddings.LayerNorm", reduce(g.op.Add, terms), size)
        return x if size == self.hidden else self.linear("embeddings_project", x, self.hidden, size)

    @cached_property
    def words(self) -> Floats:
        """Of two tied weights, a checkpoint may have kept either."""
        decoder = self.family.mask_head.decoder
        only_decoder = f"{WORDS}.weight" not in self.weights and f"{decoder}.weight" in self.weights
        tied = only_decoder and self.config.tie_word_embeddings
        return self._table(decoder if tied else WORDS, self.config.vocab_size)

    def affine(self, name: str, *shape: int, role: Role = Role.OTHER) -> Affine:
        read = self.weights.read
        return Affine(name, read(f"{name}.weight", *shape), read(f"{name}.bias", shape[0]), role)

    def linear(self, name: str, x: Value, outputs: int, inputs: int) -> Value:
        return self.g.linear(x, self.affine(name, outputs, inputs))

    def norm(self, name: str, x: Value, size: int) -> Value:
        epsilon = self.family.fixed_epsilon or self.config.layer_norm_eps
        return blocks.layer_norm(self.g, x, self.affine(name, size), float(epsilon))

    def activation(self, name: str) -> blocks.Activation:
        if name == CONFIGURED:
            name = getattr(self.config, self.family.config_activation)
        return blocks.ACTIVATIONS[name]

    def _table(self, name: str, rows: int) -> Floats:
        return self.weights.read(f"{name}.weight", rows, self.embedding_size)
