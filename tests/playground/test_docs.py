"""The examples in /docs work on the server that shows them."""

import shutil
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.playground.checks import failed_examples, operations_of
from tests.support.browser import proxy_to
from tests.support.serving import running_server, wait_until

KEY = "k3y"


def execute(page, operation_id):
    """Sends an operation's example as a user does, and gives the response."""
    operation = page.locator(f"#operations-{operation_id}")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/v1/**") as sent:
        operation.get_by_role("button", name="Execute").click()
    return sent.value


def test_every_example_works_beside_other_models(server):
    assert [
        path for _, path, operation in operations_of(server) if "description" in operation
    ] == []
    assert failed_examples(server) == {}


def test_examples_follow_the_models_whatever_their_task(tiny_repo, repo):
    repo.mkdir()
    names = ["answers", "masks", "entities", "score", "terms", "colbert"]
    wanted = [f"--model={name}" for name in names]
    with running_server("--repo", repo, "--poll-interval=0.05", *wanted) as server:

        def unanswered():
            return {path for _, path, each in operations_of(server) if "description" in each}

        def serves_only(name):
            return [model["id"] for model in server.get("/v1/models").json()["data"]] == [name]

        assert {"/v1/tokenize", "/v2/models/{name}/infer"} <= unanswered()
        for name in names:
            shutil.copytree(tiny_repo / name, repo.with_name(name)).rename(repo / name)
            wait_until(partial(serves_only, name))
            assert failed_examples(server) == {}, name
            assert "/v1/classify" in unanswered()
            assert not {"/v1/tokenize", "/v2/models/{name}/infer"} & unanswered()
            (repo / name).rename(repo.with_name(name))


@pytest.mark.parametrize("operation_id", ["Tasks-tokenize", "Tasks-classify", "Models-get_model"])
def test_docs_send_their_examples_behind_a_path_prefix(play, server, operation_id):
    with proxy_to(server, "/ml/berth") as url:
        play.page.goto(f"{url}/docs")
        response = execute(play.page, operation_id)
        assert (response.url.startswith(f"{url}/v1/"), response.status) == (True, 200)


def test_with_keys_the_examples_name_models_only_once_a_key_is_given(play, tiny_repo):
    wanted = ["--model=topics", "--model=stars", "--model=nli"]
    with (
        running_server("--repo", tiny_repo, f"--api-key={KEY}", *wanted) as server,
        proxy_to(server, "/ml/berth") as url,
    ):
        with_key = {"Authorization": f"Bearer {KEY}"}
        wait_until(lambda: server.get("/health/ready").is_success)
        for headers in ({}, with_key):
            for path in ("/docs", "/openapi.json"):
                assert "stars" not in server.get(path, headers=headers).text
        assert server.get("/openapi-for-key.json").status_code == 401

        page = play.page
        page.goto(f"{url}/docs")
        advice = page.get_by_text("Press Authorize")
        expect(advice).to_be_visible()
        page.locator(".btn.authorize").click()
        dialog = page.locator(".modal-ux")
        dialog.get_by_role("textbox").fill(KEY)
        dialog.locator("button[type=submit]").click()
        expect(advice).to_be_hidden()
        dialog.locator(".btn-done").click()
        assert execute(page, "Tasks-classify").status == 200

        page.locator(".btn.authorize").click()
        dialog.get_by_text("Logout").click()
        expect(advice).to_be_visible()
