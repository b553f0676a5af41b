"""What transformers answers, with none of Berth's code."""

import torch
import transformers

from tests.support.checkpoints import MODEL_CLASSES


def token_vectors(encoder, texts):
    """What a MultiVectorEncoder gives for `texts`, as queries and as documents."""
    sides = {"query": encoder.encode_query, "document": encoder.encode_document}
    return {side: encode(texts, convert_to_numpy=True) for side, encode in sides.items()}


class Oracle:
    def __init__(self, source, task):
        self.source = str(source)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = MODEL_CLASSES[task].from_pretrained(source, dtype=torch.float32)

    def run(self, text, text_pair=None, max_length=None):
        encoded = self.tokenizer(
            text, text_pair, truncation=bool(max_length), max_length=max_length, return_tensors="pt"
        )
        with torch.no_grad():
            return encoded, self.model(**encoded)

    def logits(self, text, text_pair=None, max_length=None):
        return self.run(text, text_pair, max_length)[1].logits[0]

    def pipeline(self, task):
        return transformers.pipeline(task, model=self.model, tokenizer=self.tokenizer, device="cpu")

    def embeddings(self, texts, **options):
        from sentence_transformers import SentenceTransformer  # Slow, and few tests need it.

        return SentenceTransformer(self.source, device="cpu").encode(texts, **options)

    def term_weights(self, texts, **options):
        from sentence_transformers import SparseEncoder

        encoder = SparseEncoder(self.source, device="cpu")
        return encoder.encode(texts, convert_to_sparse_tensor=False, **options).numpy()

    def token_vectors(self, texts):
        from sentence_transformers import MultiVectorEncoder

        return token_vectors(MultiVectorEncoder(self.source, device="cpu"), texts)

    def mask_probabilities(self, text):
        encoded, output = self.run(text.replace("[MASK]", self.tokenizer.mask_token))
        return output.logits[encoded.input_ids == self.tokenizer.mask_token_id].softmax(-1)

    def span_probabilities(self, question, context):
        """The probability of every span of tokens, by its characters; and that of no answer."""
        encoded, output = self.run(question, context)
        places = [place for place, side in enumerate(encoded.sequence_ids()) if side == 1]
        starts = output.start_logits[0, [0, *places]].softmax(-1).tolist()
        ends = output.end_logits[0, [0, *places]].softmax(-1).tolist()
        offsets = [encoded.token_to_chars(place) for place in places]
        spans = [
            (offsets[first].start, offsets[last].end, starts[first + 1] * ends[last + 1])
            for first in range(len(places))
            for last in range(first, min(first + 30, len(places)))
            if context[offsets[first].start : offsets[last].end].strip()
        ]
        return spans, starts[0] * ends[0]
