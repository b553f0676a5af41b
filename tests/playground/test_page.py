"""The page around the results: its files, its address, what is typed, keyboards and phones."""

import re

import pytest
from playwright.sync_api import expect

from berth.tasks import TASKS
from tests.playground.checks import AWKWARD, MARKUP, as_bars, in_a_shell, result_of
from tests.support.browser import Playground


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


def test_a_first_visit_shows_the_example_of_the_readme(visit, pytestconfig):
    play = visit("")
    text = play.field("Text").input_value()
    readme = (pytestconfig.rootpath / "README.md").read_text(encoding="utf-8")
    assert f'"inputs": "{text}"' in readme
    assert "/v1/classify" in play.text("#curl")


def test_the_model_is_the_one_in_the_address(visit, server):
    play = visit("")
    first, page = play["#model"].input_value(), play.page

    def expect_model(chosen, version):
        expect(play["#model"]).to_have_value(chosen)
        expect(play["#timing"]).to_contain_text(version)

    page.goto(f"{server.base_url}#entities")
    expect_model("entities", "entities@1")
    play.choose("masks")
    page.go_back()
    expect_model("entities", "entities@1")
    page.go_back()
    expect_model(first, f"{first}@1")
    for written in ("entities@1", "vectors%401"):
        page.goto(f"{server.base_url}#{written}")
        expect_model(*[written.replace("%40", "@")] * 2)

    for name in ("nope", "entities@2", "entities@x", "%", "../metrics", MARKUP):
        page.goto(f"{server.base_url}#{name}")
        expect(play["#error"]).to_have_text(f"No such model: “{name}”.")
    expect(play["#model"]).to_have_value("")
    expect(play["#fields:visible, #call:visible, #headline:visible"]).to_have_count(0)
    play.choose("vectors")
    expect_model("vectors", "vectors@1")


def test_what_is_typed_outlasts_a_reload_and_a_visit_to_the_docs(visit):
    play = visit("nli")
    play.tick("Zero-shot")
    play.tick("Several labels")
    play.run({"Text": AWKWARD, "Labels": "a\n\nb"})
    command = play.text("#curl")
    play.page.get_by_role("link", name="API docs").click()
    play.page.wait_for_url("**/docs", wait_until="commit")
    for come_back in (play.page.go_back, play.page.reload):
        come_back()
        play.wait()
        assert play.text("#curl") == command
        expect(play.field("Labels")).to_have_value("a\n\nb")


@pytest.mark.parametrize(
    ("model", "mode", "typed"),
    [
        ("topics", "", {"Text": AWKWARD, "Second text": "mine"}),
        ("nli", "Zero-shot", {"Text": AWKWARD, "Labels": "mine\nyours"}),
        ("score", "", {"Text": AWKWARD, "Second text": "mine"}),
        ("vectors", "", {"Text": AWKWARD, "Compare with": "mine"}),
    ],
)
def test_the_long_example_loses_no_typed_text(visit, model, mode, typed):
    play = visit(model)
    if mode:
        play.tick(mode)
    play.run(typed)
    own = play.request
    play.press("Try a long text")
    assert "overnight ferry" in play.text("#curl")
    assert play.text("#error") == ""
    play.run({"Text": "typed over the example"})
    play.page.reload()
    play.wait()
    play.press("Back to your text")
    assert play.request == own
    play.press("Try a long text")
    expect(play.field("Text")).to_have_value("typed over the example")

    play.run({"Text": ""})
    play.press("Back to your text")
    play.press("Try a long text")
    assert "overnight ferry" in play.text("#curl")


def test_a_mask_that_replaces_the_selection_can_be_undone(visit):
    play = visit("masks")
    play.field("Text").fill("all my words")
    play.field("Text").select_text()
    play.press("Insert [MASK]")
    assert play.request["inputs"] == "[MASK]"
    play.page.keyboard.press("ControlOrMeta+z")
    expect(play.field("Text")).to_have_value("all my words")


def test_the_page_works_where_nothing_can_be_saved(visit):
    play = visit("entities")
    play.run({"Text": "older"})
    play.page.evaluate("Storage.prototype.setItem = () => { throw new Error('full') }; 0")
    play.run({"Text": "newer"})
    assert play.text(".passage") == "newer"
    play.page.reload()
    play.wait()
    assert play.text(".passage") != "older"


def test_truncation_errors_and_an_empty_field_are_said_plainly(visit):
    play = visit("topics")
    play.run({"Text": "rain " * 200})
    expect(play["#truncated"]).to_be_hidden()

    play.choose("masks")
    play.run({"Text": "rain " * 200 + "[MASK]"})
    expect(play["#truncated"]).to_be_visible()
    alert = play.page.get_by_role("alert")

    for blank in ("", "   ", "\n\t\xa0\u3000\u200b"):
        play.run({"Text": blank})
        expect(play["#hint"]).to_have_text("Fill in “Text” to see a result.")
        expect(play["#error:visible, #call:visible"]).to_have_count(0)

    play.page.route("**/v1/fill-mask", lambda route: route.abort())
    play.run({"Text": "[MASK]"})
    expect(alert).to_contain_text("cannot be reached")
    play.page.route("**/v1/fill-mask", lambda route: route.fulfill(status=502, body=MARKUP))
    play.run({})
    expect(alert).to_contain_text("HTTP 502: the reply is not JSON")
    play.page.unroute_all()
    play.look_again()
    expect(play[".bars li"]).to_have_count(5)
    expect(alert).to_have_count(0)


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
    expect(play["#modes"]).to_be_visible()
    tab_to("radio", "Classification")
    keyboard.press("ArrowRight")
    for label, text in {"Text": "rain", "Labels": "a\nb", "Hypothesis": "{}"}.items():
        tab_to("textbox", label)
        keyboard.press("ControlOrMeta+a")
        keyboard.type(text)
    tab_to("checkbox", "Several labels")
    keyboard.press("Space")
    for label in "ab":
        keyboard.press("Tab")
        expect(play[".flags"].get_by_label(label, exact=True)).to_be_focused()
    keyboard.press("Space")
    tab_to("slider", "Threshold")
    tab_to("button", "Run")
    keyboard.press("Enter")
    play.wait()
    options = {"labels": ["a", "b"], "template": "{}", "multi_label": True, "flag": ["b"]}
    assert play.request == {"model": "nli", "inputs": "rain", **options}
    result = result_of(server, "zero-shot", "nli", "rain", **options)
    assert play.bars == as_bars(result["scores"], "label")
    tab_to("button", "Try a long text")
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
        play.choose(models[task])
        phone.evaluate("scrollTo(0, 0)")
        for part in ("#model", "#headline"):
            expect(play[part]).to_be_in_viewport(ratio=1)
        play["textarea"].last.fill("w" * 90 + " [MASK]")
        play["#form .primary"].tap()
        play.wait()
        assert play.text("#headline")
        # Rerank's reply has the id of its own request.
        assert in_a_shell(play.text("#curl")) | {"id": None} == play.reply | {"id": None}
        assert phone.evaluate("document.documentElement.scrollWidth") == screen["width"]
    assert play.faults == []
    phone.close()
