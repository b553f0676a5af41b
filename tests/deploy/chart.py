"""The chart's modes, and what it renders for them."""

import json

import yaml

from tests.deploy.programs import CHART, run

WITH_IMAGE = "--set=image.repository=registry.example/berth"
_SHARED = {"accessMode": "ReadWriteMany"}
_MONITORED = {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"team": "a"}}
MODES = {
    "export": {},
    "export-shared": {
        "repository": _SHARED | {"storageClass": "files"},
        "export": {"hubToken": {"secretName": "hub"}, "env": [{"name": "A", "value": "b"}]},
    },
    "volume": {"repository": {"source": "volume", "existingClaim": "mine", "subPath": "a/b"}},
    "image": {
        "repository": {"source": "image"},
        "image": {"digest": f"sha256:{'0' * 64}", "pullSecrets": ["registry"]},
        "autoscaling": {"queueWaitSeconds": 0.5},
        "monitoring": _MONITORED,
    },
    "gpu": {
        "repository": {"source": "image"},
        "autoscaling": {"enabled": False},
        "settings": {"backend": "torch", "workers": 4},
        "gateway": {
            "resources": {"limits": {"nvidia.com/gpu": 1}},
            "nodeSelector": {"gpu": "yes"},
            "rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0},
            "cacheClaim": "engines",
            "captureClaim": "traffic",
        },
    },
    "secured": {
        "apiKey": {"secretName": "key"},
        "tls": {"secretName": "certificate", "clientCaSecretName": "clients"},
        "monitoring": _MONITORED | {"tlsConfig": {"serverName": "berth"}},
    },
    "triton-export": {"triton": {"enabled": True}, "repository": _SHARED, "monitoring": _MONITORED},
    "triton-volume": {
        "triton": {"enabled": True, "replicas": 1},
        "repository": {"source": "volume", "existingClaim": "mine", "accessMode": "ReadOnlyMany"},
    },
    "triton-image": {"triton": {"enabled": True}, "repository": {"source": "image"}},
}


def template(values, release="berth"):
    return run("helm", "template", release, CHART, WITH_IMAGE, "-f-", input=json.dumps(values))


def render(values):
    """Each object, by its kind and its component."""
    objects = filter(None, yaml.safe_load_all(template(values)))
    return {(each["kind"], component(each)): each for each in objects}


def component(resource):
    return resource["metadata"]["labels"]["app.kubernetes.io/component"]


def pod_of(workload):
    return workload["spec"]["template"]["spec"]
