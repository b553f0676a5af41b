"""Versions that store defaults, and GLiNER models, whose labels are typed or stored."""

import pytest
from playwright.sync_api import expect

from tests.playground.checks import AWKWARD, failed_examples, result_of
from tests.support.checkpoints import make_checkpoint
from tests.support.gliner_package import save_and_predict
from tests.support.serving import export_to, running_server

TEXT = "The sky is blue.\n\nThe cat sat."


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoints):
    folder = tmp_path_factory.mktemp("defaults")
    repo, gliner = folder / "repo", folder / "pii"
    encoder = make_checkpoint(folder / "encoder", "deberta-v2", None)
    settings = {"hidden_size": 16, "max_width": 3}
    save_and_predict([{"folder": gliner, "encoder": encoder, "settings": settings}], [])
    export_to(repo, gliner, defaults={"threshold": 0})
    export_to(repo, gliner, name="ships", defaults={"threshold": 0, "labels": ["ship", "email"]})
    export_to(repo, checkpoints["tags"], defaults={"flag": ["b"]})
    export_to(repo, checkpoints["nli"], defaults={"labels": ["rain", "<b>key"]})
    export_to(repo, checkpoints["answers"], defaults={"top_k": 2})
    export_to(repo, checkpoints["vectors"], defaults={"window": 8}, prompts={"query": "query: "})
    with running_server("--repo", repo) as server:
        yield server


def test_a_stored_flag_holds_until_it_is_unticked(visit):
    play = visit("tags")
    assert 'Stored defaults: flag ["b"]' in play.text("#facts")
    assert play.texts(".flags label:has(:checked)") == ["b"]
    play.run({"Text": TEXT})
    assert play.request == {"model": "tags", "inputs": TEXT}
    assert play.texts("mark.shade") == TEXT.split("\n\n")
    play.flag("b", on=False)
    assert (play.request["flag"], play.texts("mark.shade")) == ([], [])
    play.flag("b")
    assert "flag" not in play.request


def test_stored_labels_hold_and_can_be_flagged(visit):
    play = visit("nli")
    expect(play.field("Labels")).to_be_hidden()
    assert {label for label, _ in play.bars} == {"rain", "<b>key"}
    play.flag("<b>key")
    play.set_threshold(0.01)
    assert play.text("#headline") == "Flagged: <b>key"


def test_the_pages_own_choices_give_way_to_stored_ones(visit):
    play = visit("answers")
    assert len(play.bars) == 2
    play.choose("vectors")
    play.tick("each part")
    assert play.request["return_windows"]
    assert "window" not in play.request


def test_an_embedder_with_prompts_offers_them(visit):
    play = visit("vectors")
    plain = play.reply["usage"]["tokens"]
    play.page.get_by_label("Read them as").select_option("query")
    play.wait()
    assert play.reply["usage"]["tokens"] > plain


def test_a_gliner_model_finds_the_labels_that_are_typed_or_stored(visit, server):
    play = visit("pii")
    play.run({"Text": AWKWARD, "Labels": "ship, email"})
    entities = result_of(server, "entities", "pii", AWKWARD, labels=["ship", "email"])["entities"]
    assert play.texts("#view mark") == [entity["text"] for entity in entities] != []
    assert play.tags == [entity["label"] for entity in entities]
    typed = play[".passage"].inner_html()

    play.run({"Labels": ", ".join(f"{n}{' ship' * 10}" for n in range(250))})
    expect(play.field("Labels")).to_have_attribute("aria-invalid", "true")
    assert play.text("#mistake").startswith("The labels take")

    play.choose("ships")
    assert play.request == {"model": "ships", "inputs": AWKWARD}
    assert play[".passage"].inner_html() == typed  # With the same colours.
    expect(play["#mistake"]).to_have_count(0)


def test_the_examples_in_docs_work_on_these_models(server):
    assert failed_examples(server) == {}
