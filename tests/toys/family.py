"""ALBERT with one group of layers, for sequence classification."""

from dataclasses import replace

from berth.model.families.bert import Bert


class Albert(Bert):
    prefix = "albert"
    layers = "encoder.albert_layer_groups.0.albert_layers"
    attention_names = ("attention.query", "attention.key", "attention.value", "attention.dense")
    attention_norm_name = "attention.LayerNorm"
    feed_forward_names = ("ffn", "ffn_output", "full_layer_layer_norm")

    def embeddings(self):
        embeddings = super().embeddings()
        projection = self.linear("encoder.embedding_hidden_mapping_in")
        return replace(embeddings, steps=(*embeddings.steps, projection))

    def layer(self, index):
        return super().layer(0)

    def sequence_head(self):
        return self.classifier("pooler", "tanh", "classifier")
