"""A long text, with its flagged passages or its windows shaded."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.playground.checks import AWKWARD, answer_with, as_bars, result_of

LONG = f"{AWKWARD} the sky is blue, and the key is under the mat. " * 3
IN_WINDOWS = {"window": 44, "return_windows": True}
PARAGRAPHS = ["🚢 The <b>sky</b> is blue.", "The cat sat.", "Rain."]
TEXT = "\n\n".join(PARAGRAPHS)


def shades_of(play, windows, start="start", end="end"):
    """Each lies within its window, and together they cover every word of the text."""
    shades = play["mark.shade"].evaluate_all(
        """marks => marks.map(mark => {
            const before = new Range();
            before.setStart(mark.parentNode, 0);
            before.setEndBefore(mark);
            const strength = Number(mark.style.getPropertyValue("--strength"));
            const start = [...before.toString()].length;
            return {...mark.dataset, strength, start, end: start + [...mark.textContent].length};
        })"""
    )
    assert play.text(".passage") == LONG
    assert "".join("".join(play.texts("mark.shade")).split()) == "".join(LONG.split())
    assert len(shades) > 3
    for shade, window in zip(shades, windows, strict=True):
        assert window[start] <= shade["start"] < shade["end"] <= window[end]
    return shades


def hues_of(play, selector):
    return play[selector].evaluate_all("all => all.map(n => n.style.getPropertyValue('--hue'))")


@pytest.mark.parametrize(
    ("route", "typed", "label"),
    [
        ("classify", {"Text": TEXT, "Second text": ""}, "NEUTRAL"),
        ("classify", {"Text": TEXT, "Second text": "rain"}, "NEUTRAL"),
        ("classify", {"Text": "rain", "Second text": TEXT}, "NEUTRAL"),
        ("zero-shot", {"Text": TEXT, "Labels": "a, <i>"}, "<i>"),
    ],
)
def test_flag_shows_the_passages_that_it_finds(visit, server, route, typed, label):
    play = visit("nli")
    play.tick("Zero-shot" if route == "zero-shot" else "Classification")
    play.run(typed)
    assert not {"flag", "threshold", "window"} & {*play.request}
    whole = play.texts("#headline, .bars li")

    play.flag(label)
    assert play.request["flag"] == [label]
    assert play.texts("#headline, .bars li") == whole
    assert play.text("#view h3").startswith(f"No passage is flagged as {label}.")

    play.set_threshold(0.01)
    [result] = server.post(f"/v1/{route}", json=play.request).json()["results"]
    assert play.text("#headline") == f"Flagged: {label}"
    assert play.bars == as_bars(result["scores"], "label")
    assert (play.texts(".passage"), play.texts("mark.shade")) == ([TEXT], PARAGRAPHS)
    assert play.tags == [" ".join(bar) for bar in as_bars(result["passages"], "label")]

    play.flag(label, on=False)
    assert "flag" not in play.request
    assert play.texts(".passage") == []


def test_a_passage_shows_all_its_labels_and_ticks_stay_with_their_model(visit):
    play = visit("tags")
    play.run({"Text": TEXT})
    for label in "abc":
        play.flag(label)
    assert play.tags == ["a 98.2% · b 98.2%"] * 3
    assert "Found in 3 passages" in play.texts("#view h3")
    play.choose("topics")
    assert play.texts(".flags label") == ["news", "sport", "weather"]
    assert play.request == {"model": "topics", "inputs": TEXT}
    play.choose("tags")
    assert play.request["flag"] == ["a", "b", "c"]


def test_many_labels_to_flag_are_folded(visit):
    play = visit("nli")
    play.tick("Zero-shot")
    play.run({"Labels": ",".join("abcdefghijklm")})
    expect(play[".flags input:visible"]).to_have_count(0)
    play.page.get_by_text("13 labels").click()
    for label in "ma":
        play.flag(label)
    assert play.request["flag"] == ["a", "m"]


def test_a_label_keeps_its_colour_when_windows_tie(visit):
    play, seen = visit("topics"), set()
    for labels in (["news", "sport"], ["sport", "news"], ["sport", "sport", "news"]):
        windows = [
            {"label": label, "confidence": 0.9, "start": start, "end": start + 1}
            for start, label in enumerate(labels)
        ]
        answer_with(play, "classify", lambda results, own=windows: results[0].update(windows=own))
        play.run({"Text": "abc"})
        seen |= {*zip(labels, hues_of(play, "mark.shade"), strict=True)}
        in_bars = zip(play.texts(".bars .name"), hues_of(play, ".bars li"), strict=True)
        assert seen <= {*in_bars}
    assert len({hue for _, hue in seen}) == len(seen) == 2


def test_the_best_window_of_a_pair_is_shaded_whole_and_deepest(visit, server):
    play = visit("score")
    play.tick("each part")
    play.run({"Text": "where", "Second text": LONG})
    pair = {"text": "where", "text_pair": LONG}
    windows = result_of(server, "regress", "score", pair, **IN_WINDOWS)["windows"]
    shades = shades_of(play, windows, "pair_start", "pair_end")
    scores = [window["score"] for window in windows]
    assert [float(shade["tag"]) for shade in shades] == pytest.approx(scores, rel=0.01)
    best = scores.index(max(scores))
    assert shades[best]["strength"] == 1
    assert play.text("mark.key") == LONG[windows[best]["pair_start"] : windows[best]["pair_end"]]

    play.run({"Text": LONG})
    assert play.texts(".passage") == [LONG, LONG]


def test_windows_of_an_embedding_are_shaded_by_cosine(visit, server):
    play = visit("vectors")
    play.tick("each part")
    play.run({"Text": LONG, "Compare with": "the key\nrain"})
    windows = result_of(server, "embed", "vectors", LONG, **IN_WINDOWS)["windows"]
    key = result_of(server, "embed", "vectors", "the key")["embedding"]
    cosines = [np.dot(window["embedding"], key) for window in windows]
    tags = [float(shade["tag"]) for shade in shades_of(play, windows)]
    assert tags == pytest.approx(cosines, abs=1e-3)


def test_the_long_example_flags_a_label(visit):
    play = visit("topics")
    play.press("Try a long text")
    assert play.request["flag"] == ["weather"]
    expect(play[".flags"].get_by_label("weather")).to_be_checked()
    play.press("Back to your text")
    play.choose("tags")
    play.press("Try a long text")
    assert len(play.request["flag"]) == 1
