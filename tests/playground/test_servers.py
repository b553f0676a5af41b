"""The page on servers that want a key, hang, or change their models.

Each test is one story, as a server takes seconds to start.
"""

import shutil
import signal
from functools import partial

from playwright.sync_api import expect

from berth.repository.layout import Repository
from berth.repository.promoting import promote, roll_back, start_trial
from tests.playground.checks import MARKUP, in_a_shell
from tests.support.browser import proxy_to
from tests.support.checkpoints import edit_json
from tests.support.serving import running_server, wait_until

KEY = "k3y-é✓"
WITH_KEY = {"Authorization": f"Bearer {KEY}".encode()}


def add_versions(source, repo, name, first_labels):
    staging = repo.with_name("staging") / name
    for version, label in enumerate(first_labels, 1):
        folder = shutil.copytree(source / "1", staging / str(version))
        edit_json(folder / "manifest.json", labels=[label, "b", "c"])
    staging.rename(repo / name)


def test_a_new_server_with_a_key_behind_a_proxy(play, tiny_repo, repo):
    repo.mkdir()
    wanted = ["--model=odd@1", "--model=odd@2", "--model=lost", "--poll-interval=0.1"]
    with (
        running_server("--repo", repo, f"--api-key={KEY}", *wanted) as server,
        proxy_to(server, "/ml/berth") as url,
    ):
        for method, path in (("POST", "/"), ("GET", "/v1/models"), ("GET", "/docs/x")):
            assert server.request(method, path).status_code == 401
        page = play.page
        page.goto(url)
        page.wait_for_url(f"{url}/")
        play.faults.clear()  # Without the slash, the browser had looked for the files in vain.
        for key, error in (("wrong", "The server did not accept the key."), (f" {KEY} ", "")):
            expect(play["#key"]).to_be_focused()
            play["#key"].fill(key)
            page.keyboard.press("Enter")
            expect(play["#key-error"]).to_have_text(error)
        expect(play["#no-models"]).to_be_visible()
        expect(play["#locked"]).to_be_hidden()
        expect(play["#failed"]).to_contain_text("3 models failed to load")

        add_versions(tiny_repo / "tags", repo, "odd", [MARKUP, "plain"])
        wait_until(lambda: len(server.get("/v1/models", headers=WITH_KEY).json()["data"]) == 2)
        play.look_again()
        expect(play["#model option"]).to_have_text(["odd", "odd@1 (pinned)", "odd@2 (live)"])
        play.wait()
        assert play.texts("#failed li") == ["lost: it is not in the repository"]
        play.choose("odd@1")
        page.reload()
        play.wait()
        assert (play.text("#headline"), play.bars[0][0]) == (f"{MARKUP}, b", MARKUP)
        assert play.text("#curl").startswith(f"curl '{url}/v1/classify'")
        assert "k3y" not in page.content()
        assert in_a_shell(play.text("#curl"), BERTH_API_KEY=KEY) == play.reply


def test_the_page_follows_a_server_that_hangs_and_restarts(play, tiny_repo, repo):
    repo.mkdir()
    for number in range(49):
        add_versions(tiny_repo / "tags", repo, f"m{number:02}", ["a"])
    add_versions(tiny_repo / "tags", repo, "team", ["one", "two", "three"])
    promote(Repository(repo), "team", 2)
    start_trial(Repository(repo), "team", 3, 0.1)

    with running_server("--repo", repo, "--max-memory=1GB", "--poll-interval=0.1") as server:
        play.open(f"{server.base_url}#team@1")
        assert play.texts("#model option")[49:] == [
            "team",
            "team@1 (not live)",
            "team@2 (live, 90%)",
            "team@3 (canary, 10%)",
        ]
        assert play.text("#headline") == "one, b"
        assert not any(model["loaded"] for model in server.get("/v1/models").json()["data"])
        play.choose("team")
        answer = play.text("#timing").split()[0], play.text("#headline")
        assert answer in {("team@2", "two, b"), ("team@3", "three, b")}
        promote(Repository(repo), "team", 1)
        expect(play["#timing"]).to_contain_text("team@1")  # By its own polling.

        server.process.send_signal(signal.SIGSTOP)
        play.field("Text").fill("rain")
        expect(play["#hint"]).to_contain_text("Waiting for")
        assert (play.text("#headline"), play.bars) == ("", [])
        server.process.send_signal(signal.SIGCONT)
        expect(play["#headline"]).to_have_text("one, b")

    play.run({"Text": "the sky"})
    play.look_again()
    expect(play["#away"]).to_have_text("The server cannot be reached. Waiting for it…")
    add_versions(tiny_repo / "tags", repo, "new", ["fresh"])
    port = f"--http-port={server.base_url.port}"
    with running_server("--repo", repo, port, "--model=new", "--model=team"):
        play.look_again()
        expect(play["#headline"]).to_have_text("one, b")
        not_live = ["team@2 (not live)", "team@3 (not live)"]
        assert play.texts("#model option") == ["new", "team", "team@1 (live)", *not_live]
        assert "the sky" in play.text("#curl")
        expect(play["#away"]).to_be_hidden()


def test_every_version_can_be_chosen_and_the_one_that_answers_is_described(play, tiny_repo, repo):
    repo.mkdir()
    add_versions(tiny_repo / "tags", repo, "team", ["one", "two", "three"])
    add_versions(tiny_repo / "tags", repo, "unreleased", ["first"])
    edit_json(repo / "team/3/manifest.json", staged=True, defaults={"top_k": 1})
    edit_json(repo / "unreleased/1/manifest.json", staged=True)
    roll_back(Repository(repo), "team")

    with running_server("--repo", repo, "--poll-interval=0.1") as server:
        play.open(server.base_url)
        assert play["#model"].input_value() == "team"
        others = {"team@2": "two", "team@3": "three", "unreleased@1": "first"}
        not_live = [f"{version} (not live)" for version in others]
        assert play.texts("#model option") == ["team", "team@1 (live)", *not_live]
        for version, label in others.items():
            play.choose(version)
            assert play.text("#headline") == f"{label}, b"
            assert f"version {version[-1]} is not live" in play.text("#facts")

        start_trial(Repository(repo), "team", 3, 0.5)
        play.choose("team")
        expect(play["#model"]).to_contain_text("team@3 (canary, 50%)")

        def is_answered_by(version):
            play.press("Run")
            return play.text("#timing").startswith(version)

        for version, role in ((3, "canary"), (1, "live")):
            wait_until(partial(is_answered_by, f"team@{version}"))
            with play.page.expect_response("**/v1/models"):
                play.look_again()
            facts = play.text("#facts")
            assert f"version {version} is {role}, 50%" in facts
            assert ("Stored defaults: top_k 1" in facts) == (role == "canary")
