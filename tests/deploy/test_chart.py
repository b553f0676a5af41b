"""What the chart makes of its values."""

import json

import pytest
import yaml

from berth.exporter.plan import read_plan
from tests.deploy.chart import MODES, WITH_IMAGE, pod_of, render
from tests.deploy.programs import CHART, attempt, run

pytestmark = pytest.mark.deploy


def test_it_passes_helms_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, WITH_IMAGE)


def test_settings_become_flags_and_the_grace_period_covers_them():
    settings = {
        "drain-delay": 2.5,
        "request-timeout": 600,
        "max-connection-age": None,
        "max-body-bytes": 8388608,
        "poll-interval": 0,
        "model": ["a@2", "b"],
        "access-log": True,
        "triton-tls": False,
    }
    pod = pod_of(
        render({"settings": settings, "image": {"tag": 20260101}})["Deployment", "gateway"]
    )
    assert pod["containers"][0]["args"][2:] == [
        "--access-log",
        "--drain-delay=2.5",
        "--max-body-bytes=8388608",
        "--model=a@2",
        "--model=b",
        "--poll-interval=0",
        "--read-timeout=60",
        "--request-timeout=600",
    ]
    assert pod["terminationGracePeriodSeconds"] == 733
    assert pod["containers"][0]["image"] == "registry.example/berth:20260101"


def test_the_models_become_a_plan_that_berth_reads(tmp_path):
    model = {
        "source": "a/b",
        "max-length": 128,
        "labels": ['say "no"', "<é & 😀>"],
        "multi-label": True,
        "precision": "int8",
        "min-agreement": 0.98,
    }
    (values := tmp_path / "values.yml").write_text(
        yaml.safe_dump({"export": {"models": [model, {"source": "c/d"}]}})
    )
    objects = yaml.safe_load_all(run("helm", "template", CHART, WITH_IMAGE, "-f", values))
    [config] = [each for each in objects if each["kind"] == "ConfigMap"]
    (tmp_path / "plan.toml").write_text(config["data"]["models.toml"])
    plan = read_plan(tmp_path / "plan.toml")
    assert [each.model_dump(by_alias=True, exclude_defaults=True) for each in plan] == [
        model,
        {"source": "c/d"},
    ]


def test_the_hub_token_reaches_only_the_export():
    objects = render(MODES["export-shared"])
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    assert token in pod_of(objects.pop(("Job", "export")))["containers"][0]["env"]
    assert "HF_TOKEN" not in json.dumps(list(objects.values()))


def test_the_key_file_is_mounted_so_that_the_kubelet_updates_it():
    pod = pod_of(render({"apiKeyFile": {"secretName": "teams"}})["Deployment", "gateway"])
    [container] = pod["containers"]
    secret = {"secretName": "teams", "items": [{"key": "api-keys", "path": "keys"}]}
    assert {"name": "api-keys", "secret": secret} in pod["volumes"]
    mount = {"name": "api-keys", "mountPath": "/api-keys", "readOnly": True}
    assert mount in container["volumeMounts"]
    assert "--api-key-file=/api-keys/keys" in container["args"]


@pytest.mark.parametrize(("mode", "path"), [("image", "ready"), ("triton-image", "live")])
def test_startup_waits_for_the_models_but_not_for_triton(mode, path):
    [container] = pod_of(render(MODES[mode])["Deployment", "gateway"])["containers"]
    assert container["startupProbe"]["httpGet"]["path"] == f"/health/{path}"


@pytest.mark.parametrize(("settings", "port"), [({}, 8002), ({"metrics-port": 9100}, 9100)])
def test_prometheus_scrapes_a_port_of_the_pods_that_no_service_publishes(settings, port):
    objects = render(MODES["triton-export"] | {"settings": settings})
    gateways, tritons = objects["ServiceMonitor", "monitoring"]["spec"]["endpoints"]
    [container] = pod_of(objects["Deployment", "gateway"])["containers"]
    assert {"name": gateways["targetPort"], "containerPort": port} in container["ports"]
    assert [flag for flag in container["args"] if "metrics" in flag] == [f"--metrics-port={port}"]
    published = objects["Service", "gateway"]["spec"]["ports"]
    assert [each["targetPort"] for each in published] == ["http", "grpc"]
    # The monitor selects both Services, and must not scrape Triton a second time.
    assert gateways["targetPort"] not in json.dumps(objects["Deployment", "triton"])
    assert tritons["port"] in [
        each["name"] for each in objects["Service", "triton"]["spec"]["ports"]
    ]


def test_the_metrics_port_is_closed_unless_something_scrapes_it():
    assert "metrics" not in json.dumps(render({})["Deployment", "gateway"])


def test_the_autoscaler_alone_sets_the_replicas():
    objects = render(MODES["image"])
    cpu, queue = objects["HorizontalPodAutoscaler", "gateway"]["spec"]["metrics"]
    assert cpu["resource"]["target"]["averageUtilization"] == 70
    assert queue["pods"]["target"]["averageValue"] == "500m"
    assert "replicas" not in objects["Deployment", "gateway"]["spec"]


def test_a_users_affinity_is_kept_beside_that_of_the_volume():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {"nodeAffinity": {"a": "b"}, "podAffinity": {required: [{"topologyKey": "rack"}]}}
    pod = pod_of(render({"gateway": {"affinity": affinity}})["Deployment", "gateway"])
    assert pod["affinity"]["nodeAffinity"] == {"a": "b"}
    keys = [term["topologyKey"] for term in pod["affinity"]["podAffinity"][required]]
    assert keys == ["rack", "kubernetes.io/hostname"]


@pytest.mark.parametrize(
    ("values", "mend"),
    [
        ("image.repository=", "set image.repository"),
        ("repository.source=volume", "needs repository.existingClaim"),
        ("repository.existingClaim=mine", "needs repository.source=volume"),
        ("repository.source=bucket", "source"),
        ("repository.accessMode=ReadOnlyMany", "cannot write"),
        ("triton.enabled=true", "cannot share a ReadWriteOnce volume"),
        ("triton.enabled=true,repository.source=image,settings.device=cuda", "settings.device"),
        ("tls.clientCaSecretName=a", "needs tls.secretName"),
        ("tls.secretName=a,monitoring.serviceMonitor=true", "set monitoring.tlsConfig"),
        ("autoscaling.cpuPercent=0", "needs a target"),
        ("settings.api-key=sesame", "leave out settings.api-key"),
        ("settings.api-key-file=/keys", "leave out settings.api-key-file"),
        ("settings.request-timeout=null", "request-timeout"),
        ("gateway.replcas=3", "replcas"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, mend):
    refusal = attempt("helm", "template", CHART, WITH_IMAGE, f"--set={values}")
    assert refusal.returncode == 1
    assert mend in refusal.stderr


def test_gpu_gateways_can_roll_with_no_spare_gpu_and_keep_their_cache():
    deployment = render(MODES["gpu"])["Deployment", "gateway"]
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxUnavailable": 1, "maxSurge": 0}
    pod = pod_of(deployment)
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "engines"}} in pod["volumes"]
    assert {"--backend=torch", "--workers=4"} <= set(pod["containers"][0]["args"])


def test_a_claim_turns_capture_on():
    values = {"gateway": {"captureClaim": "traffic"}, "settings": {"capture-share": 0.1}}
    pod = pod_of(render(values)["Deployment", "gateway"])
    [container] = pod["containers"]
    assert {"--capture=/capture/inputs", "--capture-share=0.1"} <= set(container["args"])
    assert {"name": "capture", "mountPath": "/capture"} in container["volumeMounts"]
    assert {"name": "capture", "persistentVolumeClaim": {"claimName": "traffic"}} in pod["volumes"]
    assert "capture" not in json.dumps(pod_of(render({})["Deployment", "gateway"]))
