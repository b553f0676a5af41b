"""`--recheck` at export, and the runtimes that the gate judges."""

import logging
import math

import numpy as np
import pytest
from pytest import approx
from scipy.stats import beta

import berth
from berth.backends.base import Session
from berth.backends.onnx_runtime import CpuBackend
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.exporter.checks import serving
from berth.exporter.checks.close_calls import Call, lower_bound, threshold_for
from berth.exporter.checks.gate import Gate
from berth.exporter.checks.verdict import Answer, judge_rechecking
from berth.exporter.converters.direct import Direct
from berth.exporter.plan import read_plan
from berth.repository.manifest import read_manifest, verify_checksums
from tests.exporter.test_precision import write_rows
from tests.support.commands import command  # noqa: F401
from tests.support.serving import export_to, open_engine

# The random classifiers give the whole sample one label, on which int8 cannot be judged.
RECHECK = {"precision": "int8", "recheck": True, "min_agreement": 0.0}


def test_the_version_is_the_fp32_one_with_int8_beside_it(repo, tiny_repo, checkpoints, caplog):
    with caplog.at_level(logging.INFO):
        berth.export(checkpoints["topics"], repo=repo, **RECHECK)
    folder = repo / "topics/1"
    manifest, plain = read_manifest(folder), read_manifest(tiny_repo / "topics/1")
    verify_checksums(folder, manifest)
    assert (manifest.format, manifest.precision, manifest.probes) == (1, "fp32", plain.probes)
    assert plain.checksums.items() < manifest.checksums.items()
    added = {"model.onnx.int8", "model.onnx.data.int8", "encoder.json.int8"}
    assert manifest.checksums.keys() - plain.checksums.keys() == added
    assert manifest.recheck.probes != plain.probes
    measured = manifest.checks[-1].measured
    assert measured["threshold"] == manifest.recheck.threshold > 0
    assert measured["rows"] + measured["threshold_rows"] == 165
    assert measured["lower_bound"] < measured["agreement"] == 1
    for words in ("100.00% the same labels", "At 95% confidence", "inputs again", "x as fast"):
        assert words in caplog.text


def test_a_plan_and_the_command_take_the_option(command, checkpoints, tmp_path):  # noqa: F811
    plan = tmp_path / "plan.toml"
    plan.write_text(
        f'[[models]]\nsource = "{checkpoints["nli"]}"\nprecision = "int8"\nrecheck = true'
        "\nmin_agreement = 0.0"
    )
    flags = ["--precision", "int8", "--recheck", "--min-agreement", "0", "--repo", "own"]
    assert command("export", checkpoints["nli"], *flags).exit_code == 0
    assert read_manifest(tmp_path / "own/nli/1").settings == read_plan(plan)[0].settings == RECHECK
    assert "int8+fp32" in command("models", "--repo", "own").output


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_needs_int8(repo, precision):
    with pytest.raises(BerthError, match="--recheck needs --precision int8"):
        berth.export("nowhere", repo=repo, precision=precision, recheck=True)


@pytest.mark.parametrize(("name", "task"), [("score", "regression"), ("vectors", "embedding")])
def test_a_task_with_no_discrete_answer_refuses_it_early(
    repo, checkpoints, monkeypatch, name, task
):
    monkeypatch.delattr(Direct, "write")
    for source, given in ((checkpoints[name], None), ("./nowhere", task)):
        with pytest.raises(BerthError, match=f"--recheck needs a discrete answer, and {task} has"):
            export_to(repo, source, task=given, **RECHECK)


def test_a_sample_too_small_to_split_is_refused(repo, checkpoints, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", 39)
    with pytest.raises(BerthError, match="Give at least 40 for --recheck"):
        export_to(repo, checkpoints["topics"], validate=rows, **RECHECK)


def test_nothing_is_published_that_would_be_no_faster(repo, checkpoints, monkeypatch):
    monkeypatch.setattr("berth.exporter.checks.verdict.threshold_for", lambda _: 1e3)
    with pytest.raises(BerthError, match="100% of the tokens again, which is no faster"):
        export_to(repo, checkpoints["topics"], **RECHECK)
    assert not repo.exists()


def test_a_safer_recipe_is_taken_where_it_saves_more_than_it_costs(repo, checkpoints, monkeypatch):
    build = Gate._build

    def build_with_threshold(gate, recipe):
        threshold = 0 if "part fp32" in recipe.name else 1e3
        monkeypatch.setattr("berth.exporter.checks.verdict.threshold_for", lambda _: threshold)
        return build(gate, recipe)

    monkeypatch.setattr(Gate, "_build", build_with_threshold)
    export_to(repo, checkpoints["topics"], **RECHECK)
    assert read_manifest(repo / "topics/1").checks[-1].measured["recipe"] == "smoothed, part fp32"


def test_the_threshold_needs_no_changed_answer_and_ignores_sure_ones():
    rng = np.random.default_rng(0)
    close = [Call(margin, margin + rng.normal(0, 0.2), True) for margin in rng.uniform(1, 2, 100)]
    sure = [Call(9, 9, True)] * 300 + [Call(math.inf, math.inf, True)] * 5
    assert threshold_for(sure + close) == approx(0.6, rel=0.15)
    assert threshold_for(sure[-5:]) == 0


def test_a_changed_answer_errs_by_both_margins():
    assert threshold_for([Call(0.25, 0.25, False)]) == approx(1.5)


@pytest.mark.parametrize(("same", "count"), [(1, 1), (1, 9), (83, 83), (240, 242), (9990, 10000)])
def test_the_bound_is_clopper_and_pearsons(same, count):
    assert lower_bound(same, count) == approx(beta.ppf(0.05, same, count - same + 1))
    assert lower_bound(0, count) == 0


def test_the_rows_that_judge_do_not_set_the_threshold(engine):
    def answers(*calls):
        return [Answer({"label": label}, margin, tokens=10) for label, margin in calls]

    exact = answers(("a", 1), ("a", 1), ("a", 0.1), ("a", 1))
    int8 = answers(("b", 5), ("a", 1.1), ("b", 0.2), ("a", 0.9))
    verdict = judge_rechecking(engine.catalog.find("topics").task, exact, {"any": int8})
    rechecking = verdict.rechecking
    assert rechecking.threshold == approx(0.3)
    assert (rechecking.int8_agreement, verdict.agreement) == (0, 0.5)
    assert rechecking.inputs_run_again == rechecking.tokens_run_again == 0.5


class Faulty(Session):
    backend = "faulty"

    def __init__(self, session, factor):
        self._session, self._factor = session, factor

    def run(self, batch, *, intra_op=False):
        return self._session.run(batch, intra_op=intra_op) * self._factor


@pytest.fixture
def serve_with(monkeypatch):
    """Makes the default backend another than ONNX Runtime, which scales a precision's logits."""

    class FaultyBackend(CpuBackend):
        def open(self, version):
            return Faulty(super().open(version), factors.get(version.manifest.precision, 1))

    factors, default = {}, Settings(threads=1)
    monkeypatch.setattr("berth.exporter.checks.gate.KernelsFirst", lambda: default)
    monkeypatch.setattr(serving, "KernelsFirst", lambda: default)
    monkeypatch.setattr(
        serving, "start_backend", lambda s: (FaultyBackend if s is default else CpuBackend)(s)
    )
    return factors.update


def test_the_gate_records_the_backend_that_serves(repo, checkpoints):
    export_to(repo, checkpoints["topics"], precision="int8", min_agreement=0.0)
    measured = read_manifest(repo / "topics/1").checks[-1].measured
    with open_engine(repo) as engine:
        backend = engine.catalog.find("topics").backend_name
    assert measured["backend"] == backend
    assert measured["by_backend"].keys() == {backend, "onnxruntime"}


def test_the_gate_needs_both_the_serving_runtime_and_the_graph(repo, balanced, serve_with, caplog):
    serve_with(int8=-1)
    with caplog.at_level(logging.INFO), pytest.raises(BerthError, match=r"at most 0\.00%"):
        export_to(repo, balanced, precision="int8")
    assert "0.00% on faulty, " in caplog.text
    assert "% on onnxruntime" in caplog.text


@pytest.mark.parametrize(
    ("precision", "options"), [("fp32", {}), ("fp32", RECHECK), ("int8", RECHECK)]
)
def test_nothing_is_published_that_would_not_load_here(
    repo, checkpoints, serve_with, monkeypatch, precision, options
):
    monkeypatch.setattr("berth.exporter.checks.verdict.threshold_for", lambda _: 0.1)
    serve_with({precision: 2})  # The same labels, from other logits.
    with pytest.raises(BerthError, match=f"could not load the .*and {precision} allows"):
        export_to(repo, checkpoints["topics"], **options)
    assert not repo.exists()
