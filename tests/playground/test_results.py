"""Each task's view, against the server's own reply."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.playground.checks import AWKWARD, MARKUP, answer_with, as_bars, in_a_shell, result_of


def test_labels_scores_and_timings(visit, server):
    play = visit("topics")
    expect(play["#modes"]).to_be_hidden()
    for pair in ("", "the sky is blue"):
        play.run({"Text": "the cat", "Second text": pair})
        result = result_of(
            server, "classify", "topics", {"text": "the cat", "text_pair": pair or None}
        )
        assert play.bars == as_bars(result["scores"], "label")
        assert play.texts("#headline, .chosen .name") == [result["label"]] * 2
    drawn = play[".track"].evaluate_all(
        "all => all.map(t => parseFloat(getComputedStyle(t, '::before').width) / t.clientWidth)"
    )
    assert drawn == pytest.approx([score["confidence"] for score in result["scores"]], abs=0.01)
    assert re.fullmatch(r"[\d.]+ ms round trip", play.text("#latency"))

    play.choose("tags")
    assert play.bars == [("a", "98.2%"), ("b", "98.2%"), ("c", "1.8%")]
    assert play.texts("#headline, .chosen .name") == ["a, b", "a", "b"]
    play.page.get_by_label("Threshold").press("End")
    play.wait()
    assert play.texts("#headline, .chosen .name") == ["No label reaches the threshold"]

    with play.page.expect_response("**/v1/regress") as answered:
        play.choose("stars")
    assert play.text("#headline") == "4.7000"
    model, tokens, *stages = play.text("#timing").split(" · ")
    assert (model, tokens) == ("stars@1", f"{play.reply['usage']['tokens']} tokens")
    sent = re.findall(r"(\w+);dur=([\d.]+)", answered.value.headers["server-timing"])
    shown = {name: float(spent) for name, spent, _ in map(str.split, stages)}
    assert list(shown) == ["tokenize", "queue", "inference", "total"]
    assert shown == pytest.approx({name: float(spent) for name, spent in sent}, abs=0.06, rel=0.01)

    play.choose("topics")
    expect(play.field("Text")).to_have_value("the cat")


def test_a_label_below_the_threshold_is_shown_as_unsure(visit):
    play = visit("topics")
    assert "threshold" not in play.text("#curl")
    label = play.text("#headline")
    play.page.get_by_label("Threshold").press("End")
    play.wait()
    assert play.texts("#headline, .chosen") == [f"Unsure: perhaps {label}"]


def test_zero_shot_on_an_nli_model(visit, server):
    play, labels = visit("nli"), [MARKUP, "rain, and more", *"abcdefghij"]
    typed = " \n\n".join(f'"{label}"' for label in labels)
    play.tick("Zero-shot")
    play.run({"Text": "the sky", "Labels": typed, "Hypothesis": "it is {}"})
    play.tick("Several labels")
    result = result_of(
        server, "zero-shot", "nli", "the sky", labels=labels, template="it is {}", multi_label=True
    )
    assert play.bars == as_bars(result["scores"][:10], "label")
    play.page.get_by_text("2 more").click()
    expect(play[".bars li"]).to_have_count(12)
    assert play.bars == as_bars(result["scores"], "label")


@pytest.mark.parametrize(
    "typed", ["a b, c,d", "a b; c;\n d,", "a b，c、d", '"a b", c, "d"', "a b\nc\n\nd"]
)
def test_labels_on_one_line_are_several_labels(visit, typed):
    play = visit("nli")
    play.tick("Zero-shot")
    play.run({"Labels": typed})
    assert play.request["labels"] == ["a b", "c", "d"] == sorted(play.texts(".bars .name"))


@pytest.mark.parametrize("several", [False, True])
def test_a_lone_label_applies_only_if_it_scores_enough(visit, several):
    play = visit("nli")
    play.tick("Zero-shot")
    play.page.get_by_label("Several labels").set_checked(several)
    play.run({"Labels": "cooking"})
    for threshold, shown in ((1, ["Does not apply"]), (0.01, ["cooking"] * 2)):
        play.set_threshold(threshold)
        assert play.texts("#headline, .chosen .name") == shown


def test_a_lone_label_needs_even_odds_by_default(visit):
    play = visit("nli")
    play.tick("Zero-shot")
    for confidence, headline in ((0.004, "Does not apply"), (0.5, "cooking")):
        answer_with(play, "zero-shot", lambda r, c=confidence: r[0].update(confidence=c))
        play.run({"Labels": "cooking"})
        assert play.text("#headline") == headline


def test_highlights_stay_right_after_emoji_and_markup_stays_text(visit, server):
    play = visit("entities")
    play.run({"Text": AWKWARD})
    entities = result_of(server, "entities", "entities", AWKWARD)["entities"]
    assert entities[-1]["start"] > AWKWARD.index("🚢")
    assert play.texts("#view mark") == [entity["text"] for entity in entities]
    assert play.tags == [entity["label"] for entity in entities]
    assert play.text(".passage") == AWKWARD

    for model in ("answers", "answers-bpe"):
        play.choose(model)
        play.run({"Question": "When?", "Context": AWKWARD})
        inputs = {"question": "When?", "context": AWKWARD}
        answers = result_of(server, "answer", model, inputs, top_k=3)["answers"]
        assert answers[0]["end"] > AWKWARD.index("🚢")
        assert play.texts("#headline, #view mark") == [answers[0]["text"]] * 2
        assert play.texts(".name") == [answer["text"] for answer in answers]
        assert play.text(".passage") == AWKWARD
    play.tick("no answer")
    assert "no_answer_confidence" in play.reply["results"][0]
    expect(play["#view"]).to_contain_text("Confidence that there is none")


def test_candidates_for_each_mask(visit, server):
    play, text = visit("masks"), f"🚢 [MASK] {AWKWARD} "
    play.field("Text").fill(text)
    play.page.get_by_role("button", name="Insert [MASK]").click()
    play.wait()
    result = result_of(server, "fill-mask", "masks", f"{text}[MASK]")
    first, second = (mask["candidates"] for mask in result["masks"])
    assert play.bars == [(t.replace("##", "…"), p) for t, p in as_bars(first + second, "token")]
    assert play.text(".passage") == result["text"]


def test_a_word_piece_is_joined_to_its_word(visit):
    def only_a_piece(route):
        route.continue_(post_data=route.request.post_data_json | {"targets": ["##k"]})

    play = visit("masks")
    play.page.route("**/v1/fill-mask", only_a_piece)
    play.run({"Text": "🚢 so un[MASK]"})
    assert play.reply["results"][0]["masks"][0]["candidates"][0]["token"] == "##k"
    assert play.texts("#headline, .passage, .name") == ["unk", "🚢 so unk", "unk"]


def test_embeddings_are_compared_by_cosine(visit, server):
    play, others = visit("vectors"), ["the sky is blue", "the key", "rain " * 200 + "x"]
    play.run({"Text": "the key", "Compare with": "\n".join(others)})
    vectors = {t: np.array(result_of(server, "embed", "vectors", t)["embedding"]) for t in others}
    cosines = {text: vector @ vectors["the key"] for text, vector in vectors.items()}
    assert play.bars[0] == ("the key", "1.000")
    assert {name: float(figure) for name, figure in play.bars} == pytest.approx(cosines, abs=6e-4)
    assert play.texts("li:has(.tag) .name") == []
    play.run({"Compare with": ""})
    assert (play.text("#headline"), play.bars) == ("32 dimensions", [])


def test_sparse_vectors_show_their_terms_and_dot_products(visit, server, checkpoints):
    play, others = visit("terms"), ["the sky is blue", "rain"]
    play.run({"Text": "the key", "Compare with": "\n".join(others)})
    vocabulary = (checkpoints["terms"] / "vocab.txt").read_text(encoding="utf-8").splitlines()
    own, *rest = vectors = np.zeros((3, len(vocabulary)))
    for vector, text in zip(vectors, ["the key", *others], strict=True):
        result = result_of(server, "sparse", "terms", text)
        vector[result["indices"]] = result["values"]
    products = sorted(zip(others, rest @ own, strict=True), key=lambda row: -row[1])
    expected = products + [(vocabulary[index], own[index]) for index in np.argsort(-own)[:10]]
    names, figures = zip(*play.bars, strict=True)
    assert list(names) == [name for name, _ in expected]
    assert list(map(float, figures)) == pytest.approx([value for _, value in expected], abs=1e-3)
    assert play.text("#headline") == f"{np.count_nonzero(own)} terms"


def test_colbert_ranks_by_maxsim_and_shows_token_vectors(visit, server):
    play, passages = visit("score"), ["the sky is blue", "the key", "rain"]
    play.tick("Rank passages")  # The two share a form, but not a scale.
    play.choose("colbert")
    play.run({"Query": "where is the key", "Passages": "\n".join(passages)})
    body = {"model": "colbert", "query": "where is the key", "documents": passages}
    ranks = server.post("/v1/rerank", json=body).json()["results"]
    names, figures = zip(*play.bars, strict=True)
    assert list(names) == [passages[rank["index"]] for rank in ranks]
    scores = [rank["relevance_score"] for rank in ranks]
    assert list(map(float, figures)) == pytest.approx(scores, rel=1e-3)
    assert play.text("#headline") == f"Passage {ranks[0]['index'] + 1} ranks first"
    assert play.text("#view h3").startswith("MaxSim")

    play.tick("Token vectors")
    play.run({"Text": "the key."})
    assert play.text("#headline") == "24 vectors of 11 dimensions"
    play["#form select"].last.select_option("document")
    play.run({"Text": "the key."})
    assert play.text("#headline") == "5 vectors of 11 dimensions"
    expect(play[".strip"]).to_have_count(4)


def test_passages_are_ranked(visit, server):
    play, passages = visit("score"), ["the sky is blue", MARKUP, "the key", "rain " * 200 + "x"]
    play.tick("Rank passages")
    play.run({"Query": "where", "Passages": "\n \n".join(passages)})
    body = {"model": "score", "query": "where", "documents": passages}
    ranks = server.post("/v1/rerank", json=body).json()["results"]
    order, scores = zip(*((rank["index"], rank["relevance_score"]) for rank in ranks), strict=True)
    names, figures = zip(*play.bars, strict=True)
    assert list(names) == [passages[index] for index in order]
    assert list(map(float, figures)) == pytest.approx(scores, rel=1e-3)
    assert play.texts(".number") == [str(index + 1) for index in order]
    assert play.text("#timing").startswith("score@1 · ")
    assert in_a_shell(play.text("#curl"))["results"] == play.reply["results"]
    expect(play["#truncated"]).to_be_hidden()
    play.run({"Query": "rain " * 200})
    assert (play.text("#error"), len(play.bars)) == ("", 4)
    play.run({"Passages": "rain " * 5000})
    expect(play["#truncated"]).to_be_visible()


@pytest.mark.parametrize(
    ("scores", "headline", "chosen"),
    [
        ({2: 0.9, 0: 0.6, 1: 0.1}, "Passage 3 fits best", ["3"]),
        ({2: 1e-5, 0: 1e-6, 1: 0}, "No passage is a clear match", []),
        ({0: 0.9, 2: 0.9, 1: 0.1}, "2 passages tie for first", ["1", "3"]),
        ({0: 0.9}, "The passage scores 0.9000", ["1"]),
    ],
)
def test_a_ranking_claims_no_more_than_its_scores_show(visit, scores, headline, chosen):
    def set_scores(results):
        results[:] = [{"index": i, "relevance_score": score} for i, score in scores.items()]

    play = visit("score")
    answer_with(play, "rerank", set_scores)
    play.tick("Rank passages")
    assert (play.text("#headline"), play.texts(".chosen .number")) == (headline, chosen)


@pytest.mark.parametrize(("model", "field"), [("colbert", "Passages"), ("vectors", "Compare with")])
def test_a_long_text_in_a_list_is_folded(visit, model, field):
    play, long = visit(model), "the sky is blue " * 100
    play.run({field: f"rain\n{long}"})
    row = play[".bars li"].filter(has_text="the sky")
    assert row.bounding_box()["height"] < 120
    row.locator("summary").click()
    assert row.bounding_box()["height"] > 300
    assert row.locator(".name").text_content() == long.strip()
    expect(play[".fold"]).to_have_count(1)


def test_words_that_the_model_cannot_read_are_marked(visit):
    play = visit("topics")
    play.run({"Text": "Amazing👍 rain", "Second text": "Thanks Maria🙏 Amazing👍"})
    assert play.texts("#unknown mark") == ["Amazing👍", "Maria🙏"]
    play.run({"Text": " ".join(f"{n}👍" for n in range(10)), "Second text": ""})
    expect(play["#unknown"]).to_contain_text("7👍 and 2 more.")
    play.run({"Text": "rain"})
    expect(play["#unknown"]).to_be_hidden()

    play.page.route("**/v1/tokenize", lambda route: route.abort(), times=1)
    play.run({})
    assert play.text("#unknown").startswith("Not checked")
    assert len(play.bars) == 3

    play.choose("answers-bpe")  # Bytes can spell anything.
    play.run({"Context": "Amazing👍"})
    assert play.text("#headline")
    expect(play["#unknown"]).to_be_hidden()


def test_a_task_that_has_no_view_gets_its_fields_and_its_json(play, visit):
    def rename_tasks(route):
        listing = route.fetch().json()
        listing["data"] = [m | {"task": "new"} for m in listing["data"] if m["id"] == "answers"]
        route.fulfill(json=listing)

    play.page.route("**/v1/models", rename_tasks)
    visit("answers")
    play.field("question").fill("Where?")
    play.field("context").fill("Under the mat.")
    expect(play["#view"]).to_contain_text('"answers"')
