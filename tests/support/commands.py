"""Runs a command in this process, on the shared repository."""

import json

import pytest
from typer.testing import CliRunner

from berth.cli.app import make_app


@pytest.fixture
def command(tiny_repo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # It would leave a handler on a stream that is closed after the test.
    monkeypatch.setattr("berth.cli.app.log_to_terminal", lambda: None)

    def command(*arguments):
        env = {"BERTH_REPO": str(tiny_repo), "BERTH_THREADS": "1"}
        return CliRunner().invoke(
            make_app(), list(map(str, arguments)), env=env, catch_exceptions=False
        )

    return command


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def rounded(value):
    """Rows that ran in different batches differ by rounding."""
    if isinstance(value, dict):
        return {key: rounded(part) for key, part in value.items()}
    if isinstance(value, list):
        return [rounded(part) for part in value]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value
