import pytest
from pytest import approx

from berth.errors import InvalidRequestError, LimitExceededError
from tests.support.checkpoints import make_checkpoint
from tests.support.faults import Tap
from tests.support.oracle import Oracle
from tests.support.serving import export_to, open_engine, predictor


@pytest.fixture
def fill(engine):
    return predictor(engine, "masks")


def test_the_filled_text_keeps_the_originals_case_and_spacing(fill):
    text = "😀 The  [MASK]\nSAT on the [MASK]."
    [result] = fill(text, targets=["cat"])
    assert result["text"] == "😀 The  cat\nSAT on the cat."
    assert [text[mask["start"] : mask["end"]] for mask in result["masks"]] == ["[MASK]"] * 2


def test_a_word_piece_loses_its_marker_in_the_text(fill):
    [result] = fill("cat[MASK]", targets=["##s"])
    assert (result["text"], result["masks"][0]["candidates"][0]["token"]) == ("cats", "##s")


def test_targets_keep_their_share_of_the_whole_vocabulary(fill, checkpoints):
    oracle = Oracle(checkpoints["masks"], "fill_mask")
    [probabilities] = oracle.mask_probabilities("The [MASK].")
    expected = {word: probabilities[oracle.tokenizer.vocab[word]].item() for word in ("cat", "key")}
    [mask] = fill("The [MASK].", targets=["Cat", "key", "cat"])[0]["masks"]
    assert {c["token"]: c["confidence"] for c in mask["candidates"]} == approx(expected, abs=1e-6)
    assert len(mask["candidates"]) == 2


@pytest.mark.parametrize("target", ["Ouagadougou", "the cat", "☃", " "])
def test_a_target_that_is_not_one_token_is_refused(fill, target):
    with pytest.raises(InvalidRequestError, match=r"targets: .* is not one token"):
        fill("The [MASK].", targets=[target])


def test_a_late_mask_is_answered_from_the_context_around_it(fill):
    [long], [last_window] = (fill("filler " * n + "The sky is [MASK].") for n in (600, 121))
    assert (long["truncated"], last_window["truncated"]) == (True, False)
    assert long["masks"][0]["candidates"] == last_window["masks"][0]["candidates"]
    assert long["text"].startswith("filler " * 600)


def test_far_apart_masks_each_get_a_window(fill):
    [both] = fill("[MASK] " + "filler " * 200 + "[MASK]")
    [first], [second] = fill("[MASK]" + " filler" * 125), fill("filler " * 125 + "[MASK]")
    assert not both["truncated"]
    for found, alone in zip(both["masks"], (first, second), strict=True):
        best, expected = found["candidates"][0], alone["masks"][0]["candidates"][0]
        assert best == expected | {"confidence": approx(expected["confidence"], abs=1e-6)}


def test_the_number_of_masks_is_checked(fill):
    with pytest.raises(InvalidRequestError, match=r"inputs\[1\]: the text has no mask"):
        fill(["[MASK]", "none"])
    with pytest.raises(LimitExceededError, match="masks: 65 is over the limit of 64"):
        fill("[MASK]" * 65)


def test_outputs_beyond_the_tokenizers_vocabulary_are_never_candidates(tmp_path, repo):
    export_to(repo, make_checkpoint(tmp_path / "wide", task="fill_mask", vocab_size=4000))
    with open_engine(repo) as engine:
        [mask] = predictor(engine, "wide")("[MASK]", top_k=20)[0]["masks"]
    assert all(candidate["token"] for candidate in mask["candidates"])


def test_a_replys_size_is_bounded(fill):
    with pytest.raises(LimitExceededError, match=r"inputs\[16\]: .* 102400 candidates"):
        fill(["[MASK] " * 64] * 1024, top_k=100)


def test_no_row_pays_for_a_neighbours_masks(tiny_repo):
    with open_engine(tiny_repo, "masks", threads=1) as engine:
        shapes = []
        Tap(engine.catalog.find("masks"), lambda _, output: shapes.append(output.shape[:2]))
        predictor(engine, "masks")(["[MASK]", "[MASK] " * 10, "the [MASK]"])
    assert shapes == [(2, 1), (1, 10)]
