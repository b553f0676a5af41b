"""The CPU image, and one with a repository baked in."""

import shutil

import psutil
import pytest
from pytest import approx
from tritonclient.grpc import InferenceServerClient

from tests.deploy.containers import scratch
from tests.support.serving import predictor

pytestmark = pytest.mark.deploy


def check_answers(server, engine):
    texts = ["the match was rained off", "news"]
    reply = server.post("/v1/classify", json={"model": "topics", "inputs": texts}).json()
    for got, wanted in zip(reply["results"], predictor(engine, "topics")(texts), strict=True):
        assert (got["label"], got["confidence"]) == (wanted["label"], approx(wanted["confidence"]))
    reply = server.post("/v1/regress", json={"model": "stars", "inputs": "a"}).json()
    assert reply["results"][0]["score"] == approx(4.7)
    with InferenceServerClient(server.grpc_address) as client:
        assert client.is_model_ready("topics")


def test_it_has_no_torch(image):
    code, log = image.run("-c", "import berth.engine.engine, torch", entrypoint=["python"])
    assert code == 1
    assert "No module named 'torch'" in log


@pytest.mark.parametrize("folder", ["/opt/berth", "/tmp", "/cache", "/models"])
def test_these_tests_give_it_nowhere_to_write(image, folder):
    assert "Read-only file system" in image.run(f"{folder}/file", entrypoint=["touch"])[1]


def test_it_serves_a_mounted_repository_as_its_own_user(image, tiny_repo, engine, tmp_path):
    repository = shutil.copytree(tiny_repo, tmp_path / "models")
    repository.chmod(0o755)
    with image.serving(mounts=[(repository, "/models", "ro")]) as server:
        check_answers(server, engine)
        [berth] = psutil.Process(server.process.pid).children()
        assert {*berth.uids(), *berth.gids()} == {10001}


def test_a_baked_image_serves_with_nothing_mounted(baked_image, engine):
    with baked_image.serving() as server:
        check_answers(server, engine)


def test_it_says_so_when_it_has_no_models(image):
    code, log = image.run("serve", "--host=127.0.0.1", "--http-port=0", "--grpc-port=0")
    assert code == 1
    assert "there are no models in /models" in log


@pytest.mark.parametrize("owns_data", [True, False])
def test_it_replaces_teis_image(image, checkpoints, engine, tmp_path, owns_data):
    """Docker makes a missing host folder root's, and TEI's image ran as root."""
    data = tmp_path / "data"
    shutil.copytree(checkpoints["vectors"], data / "vectors")
    for path in (data, *data.rglob("*")):
        path.chmod(0o777 if owns_data else 0o755)
    mounts = [(data, "/data", "rw")]
    mounts += [] if owns_data else [(scratch(tmp_path / "cache"), "/cache", "rw")]
    env = {"API_KEY": "secret", "HOSTNAME": "d0cker1d", "PORT": "0"}
    arguments = [] if owns_data else ["--model-id", "/data/vectors"]
    env |= {"MODEL_ID": "/data/vectors"} if owns_data else {}
    with image.serving(*arguments, env=env, mounts=mounts) as server:
        assert server.post("/embed", json={"inputs": "news"}).status_code == 401
        server.headers["authorization"] = "Bearer secret"
        [vector] = server.post("/embed", json={"inputs": "news"}).json()
        assert vector == approx(predictor(engine, "vectors")(["news"])[0]["embedding"], abs=1e-5)
        assert image.run("-f", f"{server.base_url}/health", entrypoint=["curl"])[0] == 0
    assert (data / "berth/exports").exists() == owns_data


def test_it_does_not_drop_teis_key_under_its_own_command(image):
    code, log = image.run("serve", env={"API_KEY": "secret"})
    assert code == 1
    assert "would answer without a key" in log
