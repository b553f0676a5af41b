"""The generated pages are up to date, and hold all that a real command or server shows."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from berth.cli.app import make_app
from docs.generate import DOCS, PAGES, render
from tests.deploy.queries import server_with_every_metric


def read(name):
    return (DOCS / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_what_the_code_gives(name):
    assert read(name) == render(name), "Run `make docs`."


def test_every_flag_in_the_help_is_on_the_page():
    app, page = make_app(), read("commands.md")
    shared = page.partition("\n## Shared flags\n")[2]
    listing = CliRunner().invoke(app, ["--help"]).output.partition("Commands:")[2]
    commands = re.findall(r"(?m)^  (\w+)", listing)
    assert "serve" in commands
    for command in commands:
        shown = re.findall(
            r"(?m)^  (--[\w-]+)", CliRunner().invoke(app, [command, "--help"]).output
        )
        own = page.partition(f"\n## `berth {command}`\n")[2].partition("\n## ")[0]
        assert set(shown) - set(re.findall(r"(?m)^\| `(--[\w-]+)", own + shared)) == {"--help"}


def test_every_route_of_a_server_is_on_the_page(server):
    page = read("routes.md")
    for path, methods in server.get("/openapi.json").json()["paths"].items():
        for method in map(str.upper, methods):
            at_the_root = f"`{method} {path.removeprefix('/models/{name}')}` †"
            assert f"`{method} {path}`" in page or at_the_root in page


def test_every_metric_of_a_server_is_on_the_page_with_its_labels(tiny_repo, tmp_path):
    with server_with_every_metric(tiny_repo, tmp_path) as (server, _):
        families = list(text_string_to_metric_families(server.get("/metrics").text))
    rows = re.findall(r"(?m)^\| `(\w+)` \| (\w+) \|(.*?)\|", read("metrics.md"))
    listed = {name.removesuffix("_total"): (kind, labels) for name, kind, labels in rows}
    ours = [f for f in families if f.name.startswith("berth_") and not f.name.endswith("_created")]
    assert ours
    for family in ours:
        kind, labels = listed[family.name]
        assert kind == family.type
        for sample in family.samples:
            assert sample.labels.keys() - {"le"} == set(re.findall(r"\w+", labels))
