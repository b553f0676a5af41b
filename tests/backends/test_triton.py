"""A gateway in front of the real Triton server."""

import asyncio
import re
import shutil
import signal
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import trustme
from pytest import approx
from tritonclient.grpc import InferenceServerClient, InferInput, aio
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from berth.engine.engine import passes
from berth.errors import BackendUnavailableError, NotReadyError
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import read_manifest
from berth.repository.promoting import promote, roll_back, start_trial
from load_tests.processes import free_port
from tests.support.checkpoints import make_checkpoint
from tests.support.gliner_package import save_and_predict
from tests.support.parity import numbers_in, sample_inputs
from tests.support.releases import publish_copy
from tests.support.serving import (
    ask,
    export_to,
    loaded_models,
    open_engine,
    predictor,
    running_server,
    wait_until,
)
from tests.support.traffic import traffic
from tests.support.triton import Triton, install_backends, needs_nvidia_wheels

pytestmark = needs_nvidia_wheels

BODY = {"inputs": "the key"}


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    return install_backends(tmp_path_factory.mktemp("backends"))


@pytest.fixture
def triton(backends, tmp_path):
    made, numbers = [], count()

    def make(repository, *flags, **where):
        made.append(
            Triton(backends, repository, tmp_path / f"{next(numbers)}.log", *flags, **where)
        )
        return made[-1]

    yield make
    for server in made:
        server.kill()


@pytest.fixture
def repo(repo, tiny_repo):
    shutil.copytree(tiny_repo / "score", repo / "score")
    return repo


def gateway(root, url, **settings):
    return open_engine(root, backend="triton", triton_url=url, poll_interval=0.05, **settings)


def test_every_task_gets_the_embedded_answers_with_no_weights_at_the_gateway(
    triton, tiny_repo, engine, tmp_path
):
    light = shutil.copytree(tiny_repo, tmp_path / "light", ignore=shutil.ignore_patterns("model.*"))
    with gateway(light, triton(tiny_repo).start().url) as remote:
        assert len(loaded_models(remote)) == len(loaded_models(engine))
        for model in loaded_models(engine):
            inputs = sample_inputs(model.manifest.task) * 40
            expected = numbers_in(predictor(engine, model.name)(inputs))
            assert numbers_in(predictor(remote, model.name)(inputs)) == approx(expected, abs=1e-5)
        for name, options in (("nli", {"labels": ["a", "b"]}), ("score", {"query": "a"})):
            ours, theirs = (
                numbers_in(predictor(e, name)("b", **options)) for e in (engine, remote)
            )
            assert theirs == approx(ours, abs=1e-5)


def test_gliner_and_a_decoder_get_the_embedded_answers(triton, tmp_path):
    encoder = make_checkpoint(tmp_path / "encoder", "deberta-v2", None)
    settings = {"hidden_size": 16, "max_width": 3}
    save_and_predict([{"folder": tmp_path / "pii", "encoder": encoder, "settings": settings}], [])
    root, texts = tmp_path / "models", sample_inputs("token_classification")
    export_to(root, tmp_path / "pii", defaults={"labels": ["a", "b"], "threshold": 0})
    export_to(root, make_checkpoint(tmp_path / "qwen3", "qwen3"))
    with open_engine(root) as engine, gateway(root, triton(root).start().url) as remote:
        for name in ("pii", "qwen3"):
            ours, theirs = (numbers_in(predictor(e, name)(texts)) for e in (engine, remote))
            assert theirs == approx(ours, abs=1e-5)


def test_triton_stops_merging_requests_at_the_token_budget(triton, repo):
    manifest = read_manifest(repo / "score/1")
    length, config = manifest.limits.max_length, repo / "score/config.pbtxt"
    # With no delay, whether requests meet depends on the machine's load. So it does with a short
    # one, since Triton merges whole batches that have waited past it.
    delayed = "dynamic_batching { max_queue_delay_microseconds: 60000000"
    config.write_text(config.read_text().replace("dynamic_batching {", delayed))
    ones, done = np.ones((16, length), np.int64), []
    inputs = [
        InferInput(spec.name, ones.shape, "INT64").set_data_from_numpy(ones)
        for spec in manifest.inputs
    ]
    with InferenceServerClient(triton(repo).start().url) as client:
        for _ in range(40):
            client.async_infer("score", inputs, lambda result, error: done.append(error))
        wait_until(lambda: len(done) > 32)  # The last few may wait for all of the delay.
        [stats] = client.get_inference_statistics("score").model_stats
        assert not any(done)
    # Triton may add one more request to a full batch that is still waiting for the model.
    assert 16 < max(batch.batch_size for batch in stats.batch_stats) <= 8192 // length + 16


def test_the_gateway_says_where_triton_computes(triton, repo, checkpoints, caplog, monkeypatch):
    export_to(repo, checkpoints["topics"], precision="int8", min_agreement=0.0)
    url = triton(repo).start().url
    with gateway(repo, url) as engine:
        assert not engine.catalog.failures
    assert caplog.text.count("on its CPU") == caplog.text.count("Triton runs score@1 on its") == 1

    get_config = aio.InferenceServerClient.get_model_config

    async def as_on_a_gpu(*arguments, **options):
        reply = await get_config(*arguments, **options)
        reply.config.instance_group[0].kind = ModelInstanceGroup.KIND_GPU
        return reply

    monkeypatch.setattr(aio.InferenceServerClient, "get_model_config", as_on_a_gpu)
    with gateway(repo, url) as engine:
        assert "no kernels for its int8" in engine.catalog.failures[Reference("topics", 1)]
        assert [model.name for model in loaded_models(engine)] == ["score"]


def test_service_resumes_after_triton_is_killed_under_load(triton, repo, engine):
    backend = triton(repo)
    with running_server(
        "--repo", repo, "--backend=triton", "--triton-url", backend.url, "--poll-interval=0"
    ) as server:

        def status_becomes(status):
            wait_until(lambda: server.get("/health/ready").status_code == status)
            seen = len(replies)
            wait_until(lambda: [r.status_code for r in replies[seen:][-10:]] == [status] * 10)

        with traffic(server, "/v1/regress", BODY) as replies:
            status_becomes(503)
            for _ in range(2):
                backend.start()
                status_becomes(200)
                backend.kill()
                status_becomes(503)
        assert server.get("/health/live").status_code == 200
    [expected] = predictor(engine, "score")(BODY["inputs"])
    for body in (reply.json() for reply in replies):
        assert body.get("code") in ("not_ready", "backend_away") or body["results"] == [
            approx(expected)
        ]


def test_a_version_that_triton_lacks_is_never_used(triton, repo, tiny_repo):
    backend = triton(repo).start()
    shutil.copytree(tiny_repo / "stars/1", repo / "score/2")  # Triton does not look again.
    with gateway(repo, backend.url) as engine:
        assert engine.catalog.find("score").version == 1
        backend.kill()
        backend.start()
        wait_until(lambda: passes(engine.check_ready))
        assert predictor(engine, "score")("a")[0]["score"] != approx(4.7)
    with gateway(repo, backend.url) as restarted:
        assert predictor(restarted, "score")("a")[0]["score"] == approx(4.7)


def test_releases_are_followed_and_triton_loads_versions_with_other_labels(triton, tmp_path):
    repository = Repository(tmp_path / "released")
    root = repository.root
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/topics", root / "topics")
    labels = len(read_manifest(root / "topics/1").labels)
    more = make_checkpoint(tmp_path / "more", "distilbert", num_labels=labels + 1)
    export_to(root, more, name="topics", stage=True)

    def answered_by(name="topics"):
        return 1 + len(predictor(engine, name)("rain")[0]["scores"]) - labels

    with gateway(root, triton(root).start().url) as engine:
        assert (answered_by(), answered_by("topics@2")) == (1, 2)
        start_trial(repository, "topics", 2, 0.5)
        wait_until(lambda: {answered_by() for _ in range(10)} == {1, 2})
        for _ in range(10):
            promote(repository, "topics", 2)
            wait_until(lambda: answered_by() == 2 and not engine.catalog.routes["topics"].trial)
            roll_back(repository, "topics")
            wait_until(lambda: answered_by() == 1)

        async def shadowed():
            await ask(engine, "topics", "rain")
            await asyncio.sleep(0.1)
            labels = [{"model": "topics", "version": "2", "outcome": "differed"}]
            return engine.metrics.registry.get_sample_value("berth_shadow_inputs_total", *labels)

        start_trial(repository, "topics", 2, 0)
        wait_until(lambda: asyncio.run(shadowed()))
        promote(repository, "topics", publish_copy(root, root / "topics/2", "topics", staged=True))
        wait_until(lambda: Reference("topics", 3) in engine.catalog.failures)  # Triton lacks it.
        assert answered_by() == 1


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [("topics", "but the manifest says"), ("stars", "differ from those stored")],
)
def test_tritons_model_is_compared_with_the_manifest(
    triton, repo, tiny_repo, tmp_path, theirs, cause
):
    other = shutil.copytree(tiny_repo / theirs, tmp_path / "other/score")
    config = other / "config.pbtxt"
    config.write_text(config.read_text().replace(theirs, "score"))
    with gateway(repo, triton(other.parent).start().url) as engine:
        assert cause in engine.catalog.failures[Reference("score", 1)]
        assert not passes(engine.check_ready)


def test_a_triton_that_restarts_on_other_weights_gets_no_requests(
    triton, repo, tiny_repo, tmp_path, caplog
):
    theirs = shutil.copytree(repo, tmp_path / "theirs")
    backend = triton(theirs).start()
    with gateway(repo, backend.url) as engine:
        backend.kill()
        wait_until(lambda: not passes(engine.check_ready))
        shutil.copytree(tiny_repo / "stars/1", theirs / "score/1", dirs_exist_ok=True)
        backend.start()

        def refused_and_logged():
            with pytest.raises(BackendUnavailableError):
                predictor(engine, "score")("a")
            return "gets no requests for score@1: its outputs here differ" in caplog.text

        wait_until(refused_and_logged)
        assert not passes(engine.check_ready)
        shutil.copytree(tiny_repo / "stars/1", repo / "score/1", dirs_exist_ok=True)
        wait_until(lambda: passes(engine.check_ready))
        assert predictor(engine, "score")("a")[0]["score"] == approx(4.7)


def test_new_files_are_taken_only_once_triton_has_loaded_them(triton, repo, tiny_repo, caplog):
    backend = triton(repo, "--model-control-mode=explicit", "--load-model=score").start()
    theirs = shutil.copytree(repo, repo.with_name("unchanged"))
    with gateway(repo, backend.url) as engine, gateway(theirs, backend.url) as stale:
        old = predictor(engine, "score")("a")
        # Replaced, not overwritten: this Triton maps its weights.
        shutil.rmtree(repo / "score/1")
        shutil.copytree(tiny_repo / "stars/1", repo / "score/1", copy_function=shutil.copy)
        wait_until(lambda: "stays as it was loaded: its outputs here differ" in caplog.text)
        assert predictor(engine, "score")("a") == old
        with InferenceServerClient(backend.url) as client:
            client.load_model("score")
        wait_until(lambda: "Replaced score@1" in caplog.text and passes(engine.check_ready))

        def answer():
            # Once the pool notices the reload, the copy waits to be verified again.
            with suppress(BackendUnavailableError):
                return predictor(engine, "score")("a")

        assert wait_until(answer)[0]["score"] == approx(4.7)
        wait_until(lambda: not passes(stale.check_ready))


def test_a_batch_size_that_an_operator_lowered_is_honoured(triton, repo):
    config = repo / "score/config.pbtxt"
    config.write_text(re.sub(r"(batch_size: \[?)\d+", r"\g<1>2", config.read_text()))
    with gateway(repo, triton(repo).start().url) as engine:
        assert len(predictor(engine, "score")(["a"] * 9)) == 9


def test_load_spreads_to_a_new_replica_and_survives_a_lost_or_hung_one(triton, repo, monkeypatch):
    addresses, resolve, port = ["127.0.0.1"], socket.getaddrinfo, free_port()

    def growing_name(host, *rest, **options):
        hosts = list(addresses) if host == "localhost" else [host]
        return [entry for one in hosts for entry in resolve(one, *rest, **options)]

    def batches(replica):
        with InferenceServerClient(replica.url) as client:
            return client.get_inference_statistics("score").model_stats[0].execution_count

    monkeypatch.setattr(socket, "getaddrinfo", growing_name)
    first, second, third = (triton(repo, host=f"127.0.0.{n}", port=port).start() for n in (1, 2, 3))
    with gateway(repo, f"localhost:{port}") as engine:
        score = predictor(engine, "score")
        expected = score("a")
        addresses += ["127.0.0.2", "127.0.0.3"]
        wait_until(lambda: score("a") and batches(second) > 3 and batches(third) > 3)
        first.kill()
        assert [score("a") for _ in range(6)] == [expected] * 6
        second.signal(signal.SIGSTOP)
        assert [score("a") for _ in range(6)] == [expected] * 6
        third.kill()
        with pytest.raises(BackendUnavailableError):
            score("a")


def test_tls_checks_tritons_certificate_against_its_name(triton, repo, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    certificate = authority.issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    stranger.cert_pem.write_to_path(tmp_path / "stranger.pem")
    flags = [f"--grpc-server-cert={tmp_path}/cert.pem", f"--grpc-server-key={tmp_path}/key.pem"]
    port = triton(repo, "--grpc-use-ssl=true", *flags).start().port
    with gateway(repo, f"localhost:{port}", triton_ca_file=tmp_path / "ca.pem") as engine:
        assert predictor(engine, "score")("a")
    for host, trusted in (("localhost", "stranger.pem"), ("127.0.0.1", "ca.pem")):
        with (
            gateway(repo, f"{host}:{port}", triton_ca_file=tmp_path / trusted) as engine,
            pytest.raises(NotReadyError),
        ):
            predictor(engine, "score")("a")
