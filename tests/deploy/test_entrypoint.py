"""Which command the image's entry point runs. `test_image.py` runs it in the image."""

import subprocess

import pytest

from tests.deploy.programs import PROJECT


@pytest.mark.parametrize(
    ("words", "variables", "wanted"),
    [
        (["berth-entrypoint"], {}, "serve||"),
        (["berth-entrypoint", "--version"], {}, "--version||"),
        (["berth-entrypoint", "export", "a b"], {"MODEL_ID": "a/b"}, "export|a b||"),
        (["berth-entrypoint", "serve"], {"MODEL_ID": "a/b"}, "serve||"),
        (["berth-entrypoint"], {"MODEL_ID": "a/b"}, "tei|--json-output|80|/data"),
        (["berth-entrypoint", "--model-id", "a b"], {}, "tei|--model-id|a b|80|/data"),
        (["berth-entrypoint", "tei"], {"PORT": "81", "HUGGINGFACE_HUB_CACHE": "/x"}, "tei|81|/x"),
        (["text-embeddings-router", "--help"], {}, "tei|--help|80|/data"),
    ],
)
def test_it_runs_berth_tei_when_it_is_started_as_tei(words, variables, wanted, tmp_path):
    (tmp_path / words[0]).symlink_to(PROJECT / "deploy/entrypoint.sh")
    berth = tmp_path / "berth"
    berth.write_text('#!/bin/sh\nIFS="|"; echo "$*|$PORT|$HUGGINGFACE_HUB_CACHE"\n')
    berth.chmod(0o755)
    env = {"PATH": str(tmp_path), "HOME": str(tmp_path), **variables}
    assert subprocess.check_output(words, env=env, text=True).strip() == wanted
