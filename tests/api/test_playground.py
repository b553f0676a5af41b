"""The page at `/`, in headless Chromium, on a real server process."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from berth.tasks import TASKS
from tests.support.browser import Playground, chromium, proxy_to
from tests.support.checkpoints import edit_json
from tests.support.serving import running_server, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
AWKWARD = f"👩‍👩‍👧 🚢 The  ferry {MARKUP}\n\nleft 𝒜 the old harbour 🌊 at dawn."
KEY = {"Authorization": "Bearer k3y"}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def desktop(browser):
    """Shared, as a new page takes longer than most tests."""
    return Playground(browser.new_page(permissions=["clipboard-read"]))


@pytest.fixture
def visit(desktop, server, request):
    """Loads the page anew. It must raise nothing, and its security policy must refuse nothing."""
    desktop.faults.clear()
    yield lambda model: desktop.open(f"{server.base_url}?{request.node.name}#{model}")
    desktop.page.unroute_all()
    assert desktop.faults == []


def result_of(server, route, model, inputs, **options):
    reply = server.post(f"/v1/{route}", json={"model": model, "inputs": inputs, **options})
    return reply.raise_for_status().json()["results"][0]


def as_bars(scores, name):
    return [(score[name], f"{score['confidence']:.1%}") for score in scores]


def in_a_shell(command, shell="sh"):
    done = subprocess.run(
        [shell], input=command.encode(), capture_output=True, env=os.environ | {"no_proxy": "*"}
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_page_is_served_under_a_strict_policy(server):
    page = server.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert not re.search(r"unsafe|\*|:", policy)
    assert server.head("/").status_code == 200
    paths = server.get("/openapi.json").json()["paths"]
    assert "get" not in paths["/"]
    assert not [path for path in paths if "playground" in path]


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [
        ("GET", "/index.html", "not_found"),
        ("GET", "/playground/", "not_found"),
        ("GET", "/playground/__init__.py", "not_found"),
        ("POST", "/playground/missing.js", "not_found"),
        ("GET", "/v1/classify", "method_not_allowed"),
        ("PUT", "/", "method_not_allowed"),
    ],
)
def test_other_requests_get_errors_in_json(server, method, path, code):
    assert server.request(method, path).json()["code"] == code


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


def test_zero_shot_on_an_nli_model(visit, server):
    play, labels = visit("nli"), [MARKUP, "rain, and more", *"abcdefghij"]
    play.tick("Zero-shot")
    play.run({"Text": "the sky", "Labels": " \n\n".join(labels), "Hypothesis": "it is {}"})
    play.tick("Several labels")
    result = result_of(
        server, "zero-shot", "nli", "the sky", labels=labels, template="it is {}", multi_label=True
    )
    assert play.bars == as_bars(result["scores"][:10], "label")
    play.page.get_by_text("2 more").click()
    expect(play[".bars li"]).to_have_count(12)
    assert play.bars == as_bars(result["scores"], "label")


def test_highlights_stay_right_after_emoji_and_markup_stays_text(visit, server):
    play = visit("entities")
    play.run({"Text": AWKWARD})
    entities = result_of(server, "entities", "entities", AWKWARD)["entities"]
    assert entities[-1]["start"] > AWKWARD.index("🚢")
    assert play.texts("mark") == [entity["text"] for entity in entities]
    tags = play["mark"].evaluate_all("marks => marks.map(mark => mark.dataset.tag)")
    assert tags == [entity["label"] for entity in entities]
    assert play.text(".passage") == AWKWARD

    for model in ("answers", "answers-bpe"):
        play.choose(model)
        play.run({"Question": "When?", "Context": AWKWARD})
        inputs = {"question": "When?", "context": AWKWARD}
        answers = result_of(server, "answer", model, inputs, top_k=3)["answers"]
        assert answers[0]["end"] > AWKWARD.index("🚢")
        assert play.texts("#headline, mark") == [answers[0]["text"]] * 2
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
    masks = result_of(server, "fill-mask", "masks", f"{text}[MASK]")["masks"]
    first, second = (mask["candidates"] for mask in masks)
    assert play.bars == as_bars(first + second, "token")
    assert play.text(".passage") == f"🚢 {first[0]['token']} {AWKWARD} {second[0]['token']}"


def test_embeddings_are_compared_by_cosine(visit, server):
    play, others = visit("vectors"), ["the sky is blue", "the key", "rain " * 200 + "x"]
    play.run({"Text": "the key", "Compare with": "\n".join(others)})
    vectors = {t: np.array(result_of(server, "embed", "vectors", t)["embedding"]) for t in others}
    cosines = {text: vector @ vectors["the key"] for text, vector in vectors.items()}
    assert play.bars[0] == ("the key", "1.000")
    assert {name: float(figure) for name, figure in play.bars} == pytest.approx(cosines, abs=6e-4)
    assert play.texts("li:has(.tag) .name") == others[2:]
    play.run({"Compare with": ""})
    assert (play.text("#headline"), play.bars) == ("32 dimensions", [])


def test_truncation_errors_and_an_empty_field_are_said_plainly(visit):
    play = visit("topics")
    play.run({"Text": "rain " * 200})
    expect(play["#truncated"]).to_be_visible()
    play.tick("in windows")
    expect(play["#truncated"]).to_be_hidden()

    play.choose("masks")
    play.run({"Text": "no mask"})
    alert = play.page.get_by_role("alert")
    expect(alert).to_have_text(f"HTTP 422: {play.reply['error']}")
    assert "Write [MASK]" in play.reply["error"]
    assert (play.text("#headline"), play.bars) == ("", [])

    play.run({"Text": ""})
    expect(play["#hint"]).to_have_text("Fill in “Text” to see a result.")
    expect(play["#error:visible, #call:visible"]).to_have_count(0)

    play.page.route("**/v1/fill-mask", lambda route: route.abort(), times=1)
    play.run({"Text": "[MASK]"})
    expect(alert).to_contain_text("cannot be reached")
    play.page.route(
        "**/v1/fill-mask", lambda route: route.fulfill(status=502, body=MARKUP), times=1
    )
    play.run({})
    expect(alert).to_contain_text("HTTP 502: the reply is not JSON")
    play.run({})
    expect(alert).to_have_count(0)
    assert len(play.bars) == 5


def test_a_late_reply_does_not_replace_a_newer_one(visit):
    play, held = visit("entities"), []
    play.page.route("**/v1/entities", lambda route: held.append(route), times=1)
    with play.page.expect_request("**/v1/entities") as older:
        play.field("Text").fill("older")
    play.run({"Text": "newer"})
    held[0].continue_()
    if response := older.value.response():
        response.finished()
    play.page.evaluate("new Promise(requestAnimationFrame)")
    assert play.texts("#error, .passage") == ["", "newer"]


def test_the_copied_command_gets_the_same_reply_in_a_shell(visit):
    play = visit("entities")
    special = (
        'it\'s "a" \\n \\\nJSON\n$HOME `id` $(id) !! @x %s\t\x7f\x1b\xa0\u2028\u202e\U000e0067'
    )
    # Linux allows one argument 128 KiB.
    for text in (special + AWKWARD, "the key" + " " * 140_000 + "'"):
        with play.page.expect_request("**/v1/entities") as sent:
            play.run({"Text": text})
        assert sent.value.post_data_json["inputs"] == text
        play["#copy"].click()
        command = play.page.evaluate("navigator.clipboard.readText()")
        assert command.replace("\n", "").isprintable()
        for shell in ("sh", "bash"):
            assert in_a_shell(command, shell) == play.reply
        assert in_a_shell("curl() { cat; }\n" + command)["inputs"] == text


def test_the_keyboard_alone_is_enough(visit, server):
    play = visit("masks")
    keyboard = play.page.keyboard

    def tab_to(role, name):
        keyboard.press("Tab")
        control = play.page.get_by_role(role, name=name).first
        expect(control).to_be_focused()
        expect(control).to_have_css("outline-style", "solid")

    tab_to("link", "API docs")
    tab_to("combobox", "Model")
    keyboard.type("nl")
    tab_to("radio", "Classification")
    keyboard.press("ArrowRight")
    for label, text in {"Text": "rain", "Labels": "a\nb", "Hypothesis": "{}"}.items():
        tab_to("textbox", label)
        keyboard.press("ControlOrMeta+a")
        keyboard.type(text)
    tab_to("checkbox", "Several labels")
    keyboard.press("Space")
    tab_to("button", "Run")
    keyboard.press("Enter")
    play.wait()
    options = {"labels": ["a", "b"], "template": "{}", "multi_label": True}
    result = result_of(server, "zero-shot", "nli", "rain", **options)
    assert play.bars == as_bars(result["scores"], "label")
    tab_to("button", "Copy")
    keyboard.press("Enter")
    expect(play["#copy"]).to_have_text("Copied")
    assert play.page.url.endswith("#nli")


def test_every_task_fits_a_phone(browser, server):
    screen = {"width": 360, "height": 640}
    phone = browser.new_page(viewport=screen, is_mobile=True, has_touch=True, color_scheme="dark")
    play = Playground(phone).open(server.base_url)
    models = {model["task"]: model["id"] for model in server.get("/v1/models").json()["data"]}
    for task in TASKS:
        play["#model"].select_option(models[task])
        play["textarea"].last.fill("w" * 90 + " [MASK]")
        play["button.primary"].tap()
        play.wait()
        assert play.text("#headline")
        assert in_a_shell(play.text("#curl")) == play.reply
        assert phone.evaluate("document.documentElement.scrollWidth") == screen["width"]
    assert play.faults == []


def test_a_new_server_with_a_key_behind_a_proxy(desktop, tiny_repo, repo, tmp_path):
    """One story, as each server takes seconds to start."""
    repo.mkdir()
    wanted = ["--model=odd@1", "--model=odd@2", "--model=lost", "--poll-interval=0.1"]
    with (
        running_server("--repo", repo, "--api-key=k3y", *wanted) as server,
        proxy_to(server, "/ml/berth", KEY) as url,
    ):
        assert {server.get(path).status_code for path in ("/", "/playground/main.js")} == {200}
        assert {server.post("/").status_code, server.get("/v1/models").status_code} == {401}
        play = desktop
        play.page.goto(url)
        expect(play["#no-models"]).to_be_visible()
        expect(play["#failed"]).to_contain_text("3 models failed to load")
        assert play.page.url == f"{url}/"

        for version, label in {"1": MARKUP, "2": "plain"}.items():
            folder = shutil.copytree(tiny_repo / "tags" / "1", tmp_path / "odd" / version)
            edit_json(folder / "manifest.json", labels=[label, "b", "c"])
        (tmp_path / "odd").rename(repo / "odd")
        wait_until(lambda: len(server.get("/v1/models", headers=KEY).json()["data"]) == 2)
        play["#look-again"].click()
        play.wait()
        assert play.texts("option") == ["odd@1", "odd@2"]
        assert play.texts("#failed li") == ["lost: it is not in the repository"]
        assert (play.text("#headline"), play.bars[0][0]) == (f"{MARKUP}, b", MARKUP)
        assert play.text("#curl").startswith(f"curl '{url}/v1/classify'")
        assert in_a_shell(play.text("#curl")) == play.reply

        play.page.route("**/v1/models", lambda route: route.abort(), times=1)
        play.page.reload()
        expect(play.page.get_by_role("alert")).to_contain_text("cannot be reached")
        expect(play["#no-models"]).to_be_hidden()


def test_a_task_that_has_no_view_gets_its_fields_and_its_json(desktop, visit):
    def rename_tasks(route):
        listing = route.fetch().json()
        listing["data"] = [m | {"task": "new"} for m in listing["data"] if m["id"] == "answers"]
        route.fulfill(json=listing)

    desktop.page.route("**/v1/models", rename_tasks)
    play = visit("answers")
    play.field("question").fill("Where?")
    play.field("context").fill("Under the mat.")
    expect(play["#view"]).to_contain_text('"answers"')
