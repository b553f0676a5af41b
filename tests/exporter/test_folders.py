"""A folder is never exported as something that it is not, and a refusal says what to do next."""

import json
import re
import shlex
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules

import berth
from berth.errors import BerthError
from berth.exporter.checks.reference import TransformersModel
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.exporter.sources.locating import locate
from berth.tasks import heads
from tests.support.checkpoints import edit_json, make_checkpoint, write_modules
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers
from tests.support.serving import export_to, open_engine, predictor, run_berth

MODEL_FILES = ("config.json", "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "the model"


def refusal(repo, folder, **options):
    with pytest.raises(BerthError) as caught:
        export_to(repo, folder, name="model", **options)
    assert not repo.exists()
    return str(caught.value)


def follow(advice, repo, source):
    """Run what the message gives, which must then be the classifier in `source`."""
    path, *flags = shlex.split(advice)
    berth.export(path, repo=repo, name="model", tokenizer=flags[1] if flags else None)
    with open_engine(repo) as engine:
        oracle = Oracle(source, "classification")
        assert_matches_transformers(predictor(engine, "model"), oracle, "classification", 128)


def split(source, model, tokenizer):
    shutil.copytree(source, tokenizer, ignore=shutil.ignore_patterns(*MODEL_FILES))
    model.mkdir(parents=True)
    for name in MODEL_FILES:
        shutil.copy(source / name, model)


@pytest.mark.parametrize("best", [None, "elsewhere/checkpoint-9"])
def test_a_trainers_output_names_a_checkpoint(repo, folder, checkpoints, best):
    for step in (9, 10):
        saved = shutil.copytree(checkpoints["topics"], folder / f"checkpoint-{step}")
        transformers.TrainerState(best_model_checkpoint=best).save_to_json(
            saved / "trainer_state.json"
        )
    advice = re.search(r"Trainer's output.*?('.*)", refusal(repo, folder))
    assert advice[1].endswith("checkpoint-9'" if best else "checkpoint-10'")
    follow(advice[1], repo, checkpoints["topics"])


def test_an_mlflow_model_names_its_model_and_its_tokenizer(repo, folder, checkpoints):
    split(checkpoints["topics"], folder / "model", folder / "components/tokenizer")
    (folder / "MLmodel").write_text("flavors:\n  transformers: {}\n")
    advice = refusal(repo, folder).partition("It is an MLflow model. Give ")[2]
    assert f"export --tokenizer '{folder}/components/tokenizer'" in refusal(repo, folder / "model")
    follow(advice, repo, checkpoints["topics"])


def test_a_hub_cache_names_its_snapshot(repo, folder, checkpoints):
    shutil.copytree(checkpoints["topics"], folder / "snapshots/0a1b")
    follow(refusal(repo, folder).partition(". Give ")[2], repo, checkpoints["topics"])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("model.onnx", "give '.*model.onnx' --tokenizer '.*' and --task"),
        ("tf_model.h5", "Convert tf_model.h5"),
        ("model.fp16.safetensors", "If model.fp16.safetensors is the whole model"),
    ],
)
def test_other_weights_are_named(repo, folder, checkpoints, name, advice):
    shutil.copytree(checkpoints["topics"], folder)
    (folder / "model.safetensors").rename(folder / name)
    assert re.search(advice, refusal(repo, folder))


def test_a_repository_is_not_a_source(repo, tiny_repo):
    for folder in (tiny_repo, tiny_repo / "topics"):
        assert "already exported" in refusal(repo, folder)


@pytest.fixture
def setfit(tmp_path, checkpoints):
    """A sentence-transformers folder, and the two files that SetFit adds."""
    folder = shutil.copytree(checkpoints["vectors"], tmp_path / "setfit")
    (folder / "model_head.pkl").write_bytes(b"never opened")
    (folder / "config_setfit.json").write_text('{"labels": ["no", "yes"]}')
    return folder


@pytest.mark.parametrize("task", [None, "fill_mask", "embedding"])
def test_setfit_is_named_whatever_the_task(repo, setfit, task):
    assert "SetFit" in refusal(repo, setfit, task=task)


def test_their_encoders_can_still_be_trained(tmp_path, setfit):
    rows = [{"text": f"key {n}", "label": n % 2} for n in range(10)]
    report = berth.train(setfit, rows, task="classification", output=tmp_path / "out", epochs=1)
    assert report["steps"] > 0


def test_a_cross_encoder_with_no_scores_is_refused(repo, folder, checkpoints):
    stack = [modules.Transformer(str(checkpoints["vectors"])), modules.Pooling(32)]
    stack.append(modules.Dense(32, 1))
    CrossEncoder(modules=stack, device="cpu").save(str(folder), create_model_card=False)
    assert "module_output_name of sentence_embedding, not scores" in refusal(repo, folder)


@pytest.mark.parametrize(
    ("family", "task"),
    [("bert", "classification"), ("modernbert", "regression"), ("mpnet", "token_classification")],
)
def test_a_trained_head_beside_pooling_needs_a_task(repo, folder, family, task):
    write_modules(make_checkpoint(folder, family, task), 32, 100)
    assert f"Give --task {task} or --task embedding" in refusal(repo, folder)
    for chosen in (task, "embedding"):
        export_to(repo, folder, name=chosen, task=chosen, max_length=100)
        with open_engine(repo, chosen) as engine:
            oracle = Oracle(folder, chosen)
            assert_matches_transformers(predictor(engine, chosen), oracle, chosen, 100)


@pytest.mark.parametrize(
    ("family", "head", "saved_as"),
    [
        ("bert", "fill_mask", "BertForMaskedLM"),
        ("modernbert", "fill_mask", "ModernBertForMaskedLM"),
        ("bert", None, "BertForSequenceClassification"),
    ],
)
def test_pooling_decides_over_pretrainings_head_or_an_absent_one(
    repo, folder, family, head, saved_as
):
    write_modules(make_checkpoint(folder, family, head), 32, 100)
    edit_json(folder / "config.json", architectures=[saved_as])
    export_to(repo, folder, name="model")
    with open_engine(repo) as engine:
        oracle = Oracle(folder, "embedding")
        assert_matches_transformers(predictor(engine, "model"), oracle, "embedding", 100)


def test_a_splade_folders_pooling_makes_another_version(repo, folder, checkpoints):
    shutil.copytree(checkpoints["terms"], folder)
    options = {"repo": repo, "name": "model", "if_changed": True}
    assert [berth.export(folder, **options) for _ in range(2)] == ["model@1"] * 2
    edit_json(folder / "1_SpladePooling/config.json", pooling_strategy="sum")
    assert berth.export(folder, **options) == "model@2"
    with open_engine(repo, "model@2") as engine:  # It is staged, since its vectors are new.
        oracle = Oracle(folder, "sparse_embedding")
        assert_matches_transformers(predictor(engine, "model@2"), oracle, "sparse_embedding", 126)


def test_weights_count_in_the_revision_under_any_name(folder, checkpoints):
    shutil.copytree(checkpoints["vectors"], folder)
    shard = (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    listed = json.loads((folder / "modules.json").read_text())
    listed[2] |= {"path": "2_Projection", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "2_Projection").mkdir()
    modules.Dense(32, 8).save(str(folder / "2_Projection"), safe_serialization=False)
    for path in (shard, folder / "2_Projection/pytorch_model.bin"):
        before = locate(str(folder))[1]
        path.write_bytes(path.read_bytes() + b" ")
        assert locate(str(folder))[1] != before


def test_the_revision_of_a_plain_folder_is_that_of_earlier_releases(folder):
    folder.mkdir()
    for name in ("vocab.txt", "model.safetensors", "README.md"):
        (folder / name).write_text(name)
    (folder / "config.json").write_text('{"model_type": "bert"}')
    assert locate(str(folder))[1].revision == (
        "sha256:40cb6c68d60b1a8ff698135182ba346727ec0553048680c38f039b20d9ef140c"
    )


def test_an_early_layout_does_not_send_the_user_to_the_bare_encoder(repo, folder, checkpoints):
    shutil.copytree(checkpoints["vectors"], folder / "0_Transformer")
    listed = json.loads((checkpoints["vectors"] / "modules.json").read_text())
    listed[0]["path"] = "0_Transformer"
    (folder / "modules.json").write_text(json.dumps(listed))
    assert "current sentence-transformers, and save it again" in refusal(repo, folder)


def test_a_wrong_folder_is_refused_before_anything_slow(tmp_path, setfit, checkpoints):
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    pointer = shutil.copytree(checkpoints["topics"], tmp_path / "pointer")
    (pointer / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    split(checkpoints["topics"], tmp_path / "weights", tmp_path / "tokenizer")
    program = """
import sys, berth
for folder in sys.argv[1:]:
    try:
        berth.export(folder, name="model")
    except berth.BerthError:
        print(sorted({"torch", "transformers", "onnx", "onnxruntime"} & sys.modules.keys()))
"""
    folders = [setfit, tmp_path, tmp_path / "weights", tmp_path / "tokenizer"]
    folders += [tmp_path / "vit", pointer, make_checkpoint(tmp_path / "headless", task=None)]
    outcome = run_berth("-c", program, *folders, command=[sys.executable], cwd=tmp_path)
    assert outcome.stdout.split() == ["[]"] * len(folders), outcome.stderr


def rename_weights(folder, rename):
    path = folder / "model.safetensors"
    save_file({rename(name): weight for name, weight in load_file(path).items()}, path)


WRAPPINGS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "parallel and compiled": lambda name: f"module._orig_mod.{name}",
    "encoder compiled": lambda name: name.replace("bert.", "bert._orig_mod."),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrapped_weights_are_served(repo, folder, checkpoints, wrapping):
    rename_weights(shutil.copytree(checkpoints["topics"], folder), WRAPPINGS[wrapping])
    follow(shlex.quote(str(folder)), repo, checkpoints["topics"])


def test_wrapped_weights_reach_a_traced_model(folder):
    make_checkpoint(folder, "albert")
    expected = Oracle(folder, "classification").model.state_dict()
    rename_weights(folder, WRAPPINGS["compiled"])
    loaded = TransformersModel(open_checkpoint(folder), "classification").model.state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in expected.items())


def test_weights_inside_another_module_are_named(repo, folder, checkpoints):
    rename_weights(shutil.copytree(checkpoints["topics"], folder), lambda name: f"net.{name}")
    assert "parts of a larger module, such as net.bert." in refusal(repo, folder)


def test_an_unmerged_adapter_among_the_weights_is_named(repo, folder, checkpoints):
    shutil.copytree(checkpoints["topics"], folder)
    adapted = peft.get_peft_model(Oracle(folder, "classification").model, peft.LoraConfig())
    save_file(adapted.state_dict(), folder / "model.safetensors")
    assert "unmerged LoRA adapter" in refusal(repo, folder)


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_a_crf_on_top_of_the_head_is_not_dropped(repo, folder, family):
    path = make_checkpoint(folder, family, "token_classification") / "model.safetensors"
    save_file(load_file(path) | {"crf.transitions": torch.ones(5, 5)}, path)
    assert "would ignore: crf.transitions" in refusal(repo, folder)


@pytest.mark.parametrize("family", ["modernbert", "albert"])
def test_a_projection_is_not_dropped_but_a_loss_is(folder, family):
    path = make_checkpoint(folder, family, None) / "model.safetensors"
    weights = load_file(path)

    def read(name):
        save_file(weights | {name: torch.ones(8, 32)}, path)
        checkpoint = open_checkpoint(folder)
        if checkpoint.family:
            return checkpoint.encoder(heads.POOLING)
        return TransformersModel(checkpoint, "embedding")

    assert read("loss_fct.weight")
    with pytest.raises(BerthError, match=r"would ignore: linear\.weight"):
        read("linear.weight")


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_gated_model_points_to_its_terms(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        outcome = run_berth("export", "owner/name", env=env, cwd=tmp_path)
        hub.shutdown()
    assert f"owner/name is gated. Accept its terms at {url}/owner/name" in outcome.stderr
