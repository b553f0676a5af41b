"""`berth bench`, as a process."""

import json
from pathlib import Path

import pytest

from tests.support.serving import run_berth

RELEASED = Path(__file__).parents[1] / "fixtures/format_1"


def bench(repo, *arguments):
    done = run_berth("bench", *arguments, "--repo", repo, "--seconds", "0")
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", ["masks", "colbert"])
def test_it_times_every_runtime_and_marks_the_default(tiny_repo, name):
    report = json.loads(bench(tiny_repo, name, "--json", "--tokens", "9999").stdout)
    runtimes = {each["runtime"]: each for each in report["runtimes"]}
    assert runtimes.keys() == {"native", "onnxruntime", "openvino"}
    assert [each["is_default"] for each in runtimes.values()].count(True) == 1
    assert all(each["latency_ms"] > 0 < each["texts_per_second"] for each in runtimes.values())
    assert report["tokens"] <= 128


def test_a_runtime_that_cannot_run_the_model_is_left_out_with_its_reason():
    done = bench(RELEASED, "score")
    assert {line.split()[0] for line in done.stdout.splitlines()[2:]} == {"onnxruntime", "openvino"}
    assert "Leaving out native" in done.stderr


def test_a_named_backend_is_timed_alone(tiny_repo):
    _, header, row = bench(
        tiny_repo, "score", "--backend=torch", "--device=cpu"
    ).stdout.splitlines()
    assert (header.split()[0], row.split()[0], row.split()[-1]) == ("backend", "torch", "yes")
