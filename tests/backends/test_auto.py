"""Which runtime `auto` gives each version, and what `native` refuses."""

import gc
import hashlib
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from berth.backends import auto, native
from berth.backends.onnx_runtime import OnnxRuntime
from berth.backends.openvino import OpenVino
from berth.errors import BerthError
from tests.support.checkpoints import make_checkpoint
from tests.support.serving import export_to, loaded_models, open_engine, predictor, run_berth

if reason := native.why_unavailable():
    pytest.skip(f"Berth's kernels are absent, since {reason}", allow_module_level=True)

from berth.backends.native.backend import NativeSession

RELEASED = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture(autouse=True)
def _on_a_timed_cpu(monkeypatch):
    monkeypatch.setattr(auto, "_is_timed", lambda: True)
    auto._has_kernels.cache_clear()
    yield
    auto._has_kernels.cache_clear()


def backends_in(repo, *names, **settings):
    with open_engine(repo, *names, **settings) as engine:
        return {model.name: model.backend_name for model in loaded_models(engine)}


def test_each_version_gets_its_own(repo, tmp_path):
    shutil.copytree(RELEASED / "score", repo / "released")
    folder = make_checkpoint(tmp_path / "model", task="regression")
    export_to(repo, folder, name="fp32")
    for precision in ("int8", "fp16"):
        export_to(repo, folder, name=precision, precision=precision, min_agreement=0.0)
    expected = {"fp32": "native", "int8": "native", "fp16": "onnxruntime"}
    assert backends_in(repo) == expected | {"released": "onnxruntime"}
    with open_engine(repo, backend="native") as engine:
        assert {model.name for model in loaded_models(engine)} == set(expected)
        with pytest.raises(Exception, match=r"only an ONNX graph.* Use --backend auto"):
            predictor(engine, "released")("a")


@pytest.mark.parametrize("task", ["classification", "fill_mask"])
def test_int8_of_odd_sizes_is_native(repo, tmp_path, task):
    sizes = {"hidden_size": 39, "num_attention_heads": 3, "intermediate_size": 67}
    folder = make_checkpoint(tmp_path / "model", task=task, **sizes)
    export_to(repo, folder, precision="int8", min_agreement=0.0)
    assert backends_in(repo) == {"model": "native"}


@pytest.mark.parametrize("part", [b'"Later"', b'"Linear","later":1'])
def test_a_later_berths_description_leaves_the_graph(tiny_repo, repo, caplog, part):
    folder = shutil.copytree(tiny_repo / "score", repo / "score") / "1"
    later = (folder / "encoder.json").read_bytes().replace(b'"Linear"', part)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checksums"]["encoder.json"] = hashlib.sha256(later).hexdigest()
    (folder / "encoder.json").write_bytes(later)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert backends_in(repo) == {"score": "onnxruntime"}
    assert "for score@1, since encoder.json is from a later Berth" in caplog.text


def test_int8_that_strays_from_the_stored_answers_leaves_the_graph(
    repo, checkpoints, monkeypatch, caplog
):
    run = NativeSession.run
    monkeypatch.setattr(NativeSession, "run", lambda *a, **k: 2 * run(*a, **k))
    export_to(repo, checkpoints["topics"], name="topics", precision="int8", min_agreement=0.0)
    assert backends_in(repo) == {"topics": "onnxruntime"}
    assert "Berth's own int8 is too far from the graph's" in caplog.text
    with pytest.raises(BerthError, match="nothing was published: its outputs here differ"):
        export_to(repo, checkpoints["topics"], name="exact")


def test_no_cycle_holds_a_plan(tiny_repo):
    """A server freezes the collector once it has started, so the weights would never be freed."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        with open_engine(tiny_repo, "score", backend="native"):
            gc.collect()
        assert "Recorder" not in {type(each).__name__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_forked_process_can_drop_the_pool():
    script = """if True:
        import os, signal, time
        from berth.backends.native import _core
        pool = _core.Pool(3)
        time.sleep(0.2)
        if not os.fork():
            signal.alarm(10)
            del pool
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_berth("-c", script, command=[sys.executable]).stdout == "0\n"


@pytest.mark.parametrize(
    ("target", "value", "said"),
    [
        ("platform.machine", "s390x", "and this CPU is s390x"),
        ("berth.backends.native._core.instruction_sets", [], "they need AVX2"),
    ],
)
def test_other_cpus_get_onnx_runtime_and_are_told_once(
    tiny_repo, monkeypatch, caplog, target, value, said
):
    monkeypatch.setattr(target, lambda: value)
    with caplog.at_level("INFO", "berth"):
        assert set(backends_in(tiny_repo, "score", "masks").values()) == {"onnxruntime"}
    assert caplog.text.count(said) == 1


@pytest.fixture
def slow_down(monkeypatch):
    """On a CPU where the kernels have not been timed, makes all runtimes slow but one."""
    monkeypatch.setattr(auto, "_is_timed", lambda: False)
    monkeypatch.setattr(auto, "_RACE_SECONDS", 0)
    kinds = {"native": NativeSession, "onnxruntime": OnnxRuntime, "openvino": OpenVino}
    originals = {name: kind.run for name, kind in kinds.items()}

    def all_but(fast):
        for name, kind in kinds.items():
            delay = 0 if name == fast else 0.1

            def run(*arguments, name=name, delay=delay, **options):
                time.sleep(delay)
                return originals[name](*arguments, **options)

            monkeypatch.setattr(kind, "run", run)

    return all_but


@pytest.mark.parametrize("fast", ["native", "onnxruntime", "openvino"])
def test_an_untimed_cpu_keeps_the_winner_of_a_race(tiny_repo, tmp_path, slow_down, fast):
    slow_down(fast)
    assert backends_in(tiny_repo, "masks", cache_dir=tmp_path) == {"masks": fast}
    slow_down("native" if fast != "native" else "openvino")
    assert backends_in(tiny_repo, "masks", cache_dir=tmp_path) == {"masks": fast}
    within_budget = "onnxruntime" if fast == "openvino" else fast
    with open_engine(tiny_repo, "masks", cache_dir=tmp_path, max_memory="1G") as engine:
        predictor(engine, "masks")("a [MASK]")
        assert [model.backend_name for model in loaded_models(engine)] == [within_budget]


def test_servers_that_start_together_race_once(tiny_repo, tmp_path, slow_down, caplog):
    slow_down("onnxruntime")
    with caplog.at_level("INFO", "berth"), ThreadPoolExecutor(2) as servers:
        found = list(
            servers.map(lambda _: backends_in(tiny_repo, "score", cache_dir=tmp_path), "ab")
        )
    assert found == [{"score": "onnxruntime"}] * 2
    assert caplog.text.count("is the fastest runtime") == 1


def test_a_cpu_with_amx_counts_as_untimed(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(native._core, "has_amx", lambda: True)
    assert not auto._is_timed()


def test_without_a_writable_cache_every_worker_takes_onnx_runtime(
    tiny_repo, tmp_path, slow_down, caplog
):
    slow_down("native")
    (blocked := tmp_path / "file").touch()
    assert backends_in(tiny_repo, "score", cache_dir=blocked) == {"score": "onnxruntime"}
    assert "no race can be recorded in --cache-dir" in caplog.text


def answer_wrongly(monkeypatch, kind):
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda *a, **k: 2 + run(*a, **k))


def test_a_wrong_runtime_neither_wins_nor_loses_for_good(
    tiny_repo, tmp_path, slow_down, monkeypatch
):
    slow_down("native")
    answer_wrongly(monkeypatch, NativeSession)
    assert backends_in(tiny_repo, "score", cache_dir=tmp_path) != {"score": "native"}
    slow_down("native")
    assert backends_in(tiny_repo, "score", cache_dir=tmp_path) == {"score": "native"}


def test_a_remembered_winner_that_is_wrong_gives_way(tiny_repo, tmp_path, slow_down, monkeypatch):
    slow_down("onnxruntime")
    assert backends_in(tiny_repo, "score", cache_dir=tmp_path) == {"score": "onnxruntime"}
    answer_wrongly(monkeypatch, OnnxRuntime)
    with FileLock(tmp_path / "races/lock"):  # Nor does the load wait for another model's race.
        assert backends_in(tiny_repo, "score", cache_dir=tmp_path) == {"score": "native"}


def test_export_checks_the_kernels_where_they_would_lose(repo, checkpoints, slow_down, monkeypatch):
    slow_down("onnxruntime")
    answer_wrongly(monkeypatch, NativeSession)
    with pytest.raises(BerthError, match="nothing was published: its outputs here differ"):
        export_to(repo, checkpoints["score"])


@pytest.mark.parametrize("has_int16", [False, True])
def test_16_bit_attention_is_stored_only_where_the_gate_ran_it(
    repo, checkpoints, monkeypatch, has_int16
):
    monkeypatch.setattr(native, "has_int16_attention", lambda: has_int16)
    export_to(repo, checkpoints["score"], precision="int8", min_agreement=0.0)
    assert (b'"int16":true' in (repo / "score/1/encoder.json").read_bytes()) == has_int16


def test_the_gate_judges_the_kernels_where_they_lose_and_int8_races_only_what_it_judged(
    repo, checkpoints, tmp_path, slow_down, caplog
):
    slow_down("openvino")
    with caplog.at_level("INFO", "berth"):
        export_to(repo, checkpoints["score"], precision="int8", min_agreement=0.0)
    assert "on native" in caplog.text
    assert backends_in(repo, cache_dir=tmp_path)["score"] in ("native", "onnxruntime")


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
