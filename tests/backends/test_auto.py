"""Which runtime `auto` gives each version, and what `native` refuses."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from berth.backends import auto, native
from tests.support.checkpoints import make_checkpoint
from tests.support.serving import export_to, open_engine, predictor, run_berth

if reason := native.why_unavailable():
    pytest.skip(f"Berth's kernels are absent, since {reason}", allow_module_level=True)

RELEASED = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    monkeypatch.setattr(native._core, "has_amx", lambda: False)
    auto._native_wins.cache_clear()
    yield
    auto._native_wins.cache_clear()


def backends_in(repo, *names, **settings):
    with open_engine(repo, *names, **settings) as engine:
        return {model.name: model.backend_name for model in engine.catalog.models}


def test_each_version_gets_its_own(repo, tmp_path):
    shutil.copytree(RELEASED / "score", repo / "released")
    folder = make_checkpoint(tmp_path / "model", task="regression")
    export_to(repo, folder, name="fp32")
    for precision in ("int8", "fp16"):
        export_to(repo, folder, name=precision, precision=precision, min_agreement=0.0)
    expected = {"fp32": "native", "int8": "native", "fp16": "onnxruntime"}
    assert backends_in(repo) == expected | {"released": "onnxruntime"}
    with open_engine(repo, backend="native") as engine:
        assert {model.name for model in engine.catalog.models} == set(expected)
        with pytest.raises(Exception, match=r"only an ONNX graph.* Use --backend auto"):
            predictor(engine, "released")("a")


@pytest.mark.parametrize(
    ("target", "value", "said"),
    [
        ("platform.machine", "aarch64", "they are for x86-64, and this CPU is aarch64"),
        ("berth.backends.native._core.instruction_sets", [], "they need AVX2"),
        ("berth.backends.native._core.has_amx", True, "this CPU has AMX"),
    ],
)
def test_other_cpus_get_onnx_runtime_and_are_told_once(
    tiny_repo, monkeypatch, caplog, target, value, said
):
    monkeypatch.setattr(target, lambda: value)
    with caplog.at_level("INFO", "berth"):
        assert set(backends_in(tiny_repo, "score", "masks").values()) == {"onnxruntime"}
    assert caplog.text.count(said) == 1


def test_native_names_what_is_missing(tiny_repo):
    hidden = "import sys; sys.modules['berth.backends.native._core'] = None; import berth.__main__"
    arguments = ["serve", "--repo", tiny_repo, "--backend", "native"]
    done = run_berth(*arguments, command=[sys.executable, "-c", hidden])
    assert done.returncode == 1
    assert "needs Berth's own kernels, and they were not built" in done.stderr
    assert "Traceback" not in done.stderr


def test_native_serving_loads_no_other_runtime(tiny_repo):
    script = f"""if True:
        import sys, berth
        from berth.backends.native import _core
        with berth.load("score", repo={str(tiny_repo)!r}, backend="native") as model:
            model.predict("a")
        print(sorted({{"onnx", "onnxruntime", "torch"}} & sys.modules.keys()))
    """
    assert run_berth("-c", script, command=[sys.executable]).stdout == "[]\n"


def test_all_models_share_one_pool_of_threads(tiny_repo):
    def threads_for(*names):
        before = set(os.listdir("/proc/self/task"))
        with open_engine(tiny_repo, *names, threads=8):
            return len(set(os.listdir("/proc/self/task")) - before)

    # A pool for each would be 21 more. A thread that hashed a file may still be ending.
    assert threads_for("score", "masks", "topics", "nli") < threads_for("score") + 7
