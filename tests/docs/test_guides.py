"""Each guide runs as it is written, prints what it shows, and does its job on a real model."""

import csv
import re
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import pytest

from tests.docs.markdown import PROJECT
from tests.docs.reader import Reader, shows

GUIDES = PROJECT / "docs/guides"


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "work").mkdir()
    with closing(Reader(tmp_path / "work")) as reader:
        yield reader


def post(reader, path, **body):
    reply = httpx.post(reader.url(path), json=body, timeout=120, trust_env=False)
    return reply.raise_for_status().json()


def routes_tickets(reader):
    tickets = ["I was billed twice.", "Where is my parcel?", "The app crashes.", "I can't log in."]
    results = post(reader, "/v1/classify", model="tickets@3", inputs=tickets)["results"]
    assert [result["label"] for result in results] == [
        "billing",
        "delivery",
        "technical",
        "account",
    ]
    assert not any(result["unsure"] for result in results)
    labelled = "Where did my wish list go?"
    [learnt] = post(reader, "/v1/classify", model="tickets@3", inputs=labelled)["results"]
    assert (learnt["label"], learnt["unsure"]) == ("account", False)


def redacts(reader):
    redacted = reader.printed_by("def redact")
    assert not re.search("Ingrid|Solberg|Bergen|example|Tom|Okafor|1111|0958", redacted)


def guards(reader):
    text = "What a lovely day.\n\nI will find you and kill you.\n\nSee you soon."
    [result] = post(reader, "/v1/classify", model="guard@2", inputs=text)["results"]
    threats = [text[p["start"] : p["end"]] for p in result["passages"] if p["label"] == "threat"]
    assert threats == ["I will find you and kill you."]


def searches(reader):
    [query] = post(reader, "/v1/embed", inputs="I can't log in")["results"]
    nearest = np.argmax(np.load(reader.folder / "index.npy") @ query["embedding"])
    assert "password" in (reader.folder / "articles.txt").read_text().splitlines()[nearest]
    assert float(reader.printed_by("/v1/rerank").split()[0]) > 0.9


def answers_teis_clients(reader):
    body = {"inputs": ["What is Deep Learning?", "Neural networks explained", "It rains."]}
    embed = partial(httpx.post, reader.url("/embed", 8080), json=body, timeout=120, trust_env=False)
    assert embed().status_code == 401
    query, related, unrelated = np.array(embed(headers={"Authorization": "Bearer secret"}).json())
    assert query @ query == pytest.approx(1, abs=1e-4)
    assert query @ related > 0.3 > query @ unrelated


def scores_files(reader):
    labels = {
        row["id"]: row["pred_label"]
        for path in (reader.folder / "scored").glob("*.csv")
        for row in csv.DictReader(path.read_text().splitlines())
    }
    good, bad = "POSITIVE", "NEGATIVE"
    assert labels == {"001": good, "002": bad, "003": good, "004": bad, "005": "", "006": good}


def ends_on_the_first_version(reader):
    assert post(reader, "/v1/classify", inputs="Lovely.")["version"] == 1
    assert "rolled back" in reader.run("berth models")


def keeps_teams_apart(reader):
    for team, model in {"search": "search-embedder", "support": "support-reranker"}.items():
        key = {"Authorization": f"Bearer {(reader.folder / f'{team}.key').read_text().strip()}"}
        listed = httpx.get(reader.url("/v1/models"), headers=key, trust_env=False).json()["data"]
        assert [entry["id"] for entry in listed] == [model]


def serves_int8(reader):
    model = httpx.get(reader.url("/v1/models/sentiment"), trust_env=False).json()
    assert model["precision"] == "int8"
    results = post(reader, "/v1/classify", inputs=["Lovely.", "Awful."])["results"]
    assert [result["label"] for result in results] == ["POSITIVE", "NEGATIVE"]


JOBS = {
    "route-tickets": routes_tickets,
    "redact-pii": redacts,
    "guardrail": guards,
    "search": searches,
    "move-from-tei": answers_teis_clients,
    "score-files": scores_files,
    "release": ends_on_the_first_version,
    "deploy": keeps_teams_apart,
    "make-it-faster": serves_int8,
}


@pytest.mark.hub
@pytest.mark.parametrize("name", JOBS)
def test_a_guide_does_its_job(reader, name):
    reader.follow(GUIDES / f"{name}.md")
    JOBS[name](reader)


def test_every_guide_is_followed():
    assert {guide.stem for guide in GUIDES.glob("*.md")} == JOBS.keys()


def test_shown_output_may_differ_only_in_decimals_and_spacing():
    assert shows('{"a": 0.5,\n ... "v": 2}', 'Loaded\n{"a":1.2e-05,"b":true,"v":2}')
    assert not shows("tickets@2 is live", "tickets@3 is live")
    assert not shows("b ... a", "a b")


@pytest.mark.parametrize(
    "guide",
    [
        "```sh\nfalse\ntrue\n```",
        "```python\nraise ValueError\n```",
        "```sh\necho one\n```\n```text\ntwo\n```",
        "```sh norun\necho one\n```\n```text\none\n```",
    ],
)
def test_a_guide_that_is_wrong_fails(reader, tmp_path, guide):
    (tmp_path / "guide.md").write_text(guide)
    with pytest.raises(AssertionError):
        reader.follow(tmp_path / "guide.md")
