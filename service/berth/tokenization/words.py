"""Which tokens start a word."""

from collections.abc import Iterator
from itertools import chain, pairwise

from tokenizers import Tokenizer

from berth.tokenization.spans import inside_a_word, is_blank
from berth.tokenization.tokenizer import Tokens

# How SentencePiece and byte-level vocabularies write the space before a word.
_SPACE_MARKS = ("▁", "Ġ")


def starts(tokenizer: Tokenizer, text: str, tokens: Tokens) -> Iterator[bool]:
    """For each token, whether it starts a word.

    Words are found in the text, since only WordPiece marks them in its tokens.

    A space mark that stands alone before a word is that word's first piece, as it was in training.
    Any other blank token stays with the word before it.
    """
    pieces = chain((tokenizer.id_to_token(token) or "" for token in tokens.ids), _SPACE_MARKS[:1])
    read_to, led = 0, False
    for (piece, following), start, end in zip(pairwise(pieces), *tokens.offsets.T, strict=True):
        leads = piece in _SPACE_MARKS and not following.startswith(_SPACE_MARKS)
        # Several tokens may share one character.
        follows = led or start < read_to or is_blank(text, start, end)
        # SentencePiece reads some invisible characters as spaces, even inside a word.
        yield (leads or not follows) and not inside_a_word(text, start)
        read_to, led = end, leads


def starts_as_in_transformers(
    tokenizer: Tokenizer, text: str, tokens: Tokens, unknown_id: int | None
) -> Iterator[bool]:
    """For each token, whether transformers' pipeline takes it to start a word.

    Without WordPiece, only spaces count, so punctuation joins the word before it.
    """
    marks_pieces = getattr(tokenizer.model, "continuing_subword_prefix", None)
    for token, start, end in zip(tokens.ids, *tokens.offsets.T, strict=True):
        if token == unknown_id:
            yield True
        elif marks_pieces:
            yield len(tokenizer.id_to_token(token) or "") == end - start
        else:
            yield start == 0 or " " in text[start - 1 : start + 1]
