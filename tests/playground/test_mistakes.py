"""A request that the server refuses is explained beside the field that caused it."""

import pytest
from playwright.sync_api import expect

MANY = "\n".join(map(str, range(1025)))
# The model, its mode, the field, what is typed in it, and what the page says.
MISTAKES = [
    ("nli", "Zero-shot", "Hypothesis", "about", "This must hold {} once, where the label goes."),
    ("nli", "Zero-shot", "Hypothesis", "{}" + "a" * 999, "Too long: the limit is 1000 characters."),
    ("nli", "Zero-shot", "Labels", "a, a", "A label is given twice."),
    ("nli", "Zero-shot", "Labels", "a," + "b" * 1001, "Label 2: too long: the limit is 1000"),
    ("nli", "Zero-shot", "Labels", "a," + "b " * 200, "Label 2 and the hypothesis leave no room"),
    ("masks", "", "Text", "no mask", "The text has no mask. Write [MASK] in it."),
    ("masks", "", "Text", "[MASK] " * 65, "Too many masks: 65, and this server takes 64"),
    ("colbert", "", "Passages", MANY, "Too many: 1025, and this server takes 1024"),
    ("vectors", "", "Compare with", MANY, "Too many: 1026, and this server takes 1024"),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[-1][:30])
def test_a_mistake_is_explained_beside_its_field(visit, mistake):
    model, mode, label, typed, words = mistake
    play = visit(model)
    if mode:
        play.tick(mode)
    field = play.field(label)
    right = field.input_value()
    field.evaluate("(field, text) => field.value = text", typed)  # Typing many lines is slow.
    play.press("Run")
    alert = play[".field"].filter(has=play["[aria-invalid]"]).get_by_role("alert")
    assert alert.text_content().startswith(words)
    expect(field).to_have_accessible_description(alert.text_content())
    assert play.texts("#error, #hint, #headline") == ["", f"Correct “{label}” to see a result.", ""]
    assert play.reply["code"]  # The server's own words stay at hand.

    play.run({label: right})
    expect(play["[aria-invalid], #mistake"]).to_have_count(0)
    assert play.text("#headline")


@pytest.mark.parametrize(
    ("model", "label"),
    [("topics", "Second text"), ("answers", "Question"), ("vectors", "Compare with")],
)
def test_the_right_one_of_two_texts_is_blamed(visit, model, label):
    play = visit(model)
    play.field(label).evaluate("field => field.value = 'half of an emoji \\ud83d'")
    play.press("Run")
    expect(play.field(label)).to_have_attribute("aria-invalid", "true")
    assert "valid Unicode" in play.text("#mistake")


def test_a_refusal_that_blames_no_field_is_shown_as_it_is(visit):
    play = visit("topics")
    play.page.route("**/v1/classify", lambda call: call.continue_(post_data={"inputs": "a"}))
    play.press("Run")
    assert play.text("#error") == f"HTTP 422: {play.reply['error']}"
    expect(play["#mistake"]).to_have_count(0)
