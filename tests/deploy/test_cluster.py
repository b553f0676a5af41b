"""The chart, installed in a real control plane that enforces restricted pod security."""

import json
from collections import Counter

import pytest

from tests.deploy.chart import MODES, WITH_IMAGE, component, template
from tests.deploy.cluster import control_plane
from tests.deploy.programs import CHART, attempt
from tests.support.serving import wait_until

pytestmark = pytest.mark.deploy

THREE_GATEWAYS = {"autoscaling": {"enabled": False}, "gateway": {"replicas": 3}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        room = {"cpu": "1000", "memory": "4Ti", "pods": "500"}
        for name in ("cpu-1", "cpu-2", "cpu-3", "gpu-1", "gpu-2"):
            gpus = {"nvidia.com/gpu": "100"} if "gpu" in name else {}
            taints = [{"key": key, "effect": "NoSchedule"} for key in gpus]
            status = {"capacity": room | gpus, "allocatable": room | gpus}
            labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": "a"}
            cluster.create("Node", name, labels, spec={"taints": taints}, status=status)
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.restricted_namespace()


def install(namespace, values, release="berth"):
    arguments = ["upgrade", "--install", release, CHART, WITH_IMAGE, "-f-"]
    namespace.helm(*arguments, input=json.dumps(values))


def provide_volume(namespace, mode):
    spec = {
        "capacity": {"storage": "10Gi"},
        "accessModes": [mode],
        "csi": {"driver": "disk.example", "volumeHandle": namespace.namespace},
        "claimRef": {"namespace": namespace.namespace, "name": "berth"},
    }
    namespace.create("PersistentVolume", namespace.namespace, spec=spec)


def placement(namespace, count):
    """Each pod's component and node, once that many have one."""

    def placed():
        pods = [(component(pod), pod["spec"].get("nodeName")) for pod in namespace.get("pods")]
        return len(pods) == count and all(node for _, node in pods) and pods

    return wait_until(placed, 120)


def names(namespace, kind):
    return [each["metadata"]["name"] for each in namespace.get(kind)]


def test_the_namespace_refuses_an_ordinary_pod(namespace):
    refusal = namespace.kubectl("run", "plain", "--image=plain", through=attempt)
    assert 'violates PodSecurity "restricted' in refusal.stderr


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_installs_and_its_pods_are_admitted(namespace, mode):
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    namespace.kubectl("apply", *strictly, "-f-", input=template(MODES[mode]))
    install(namespace, MODES[mode])
    workloads = namespace.get("deployments,jobs")
    wanted = Counter({component(each): each["spec"].get("replicas", 1) for each in workloads})
    assert ("triton" in wanted) == ("triton" in mode)
    wait_until(lambda: Counter(map(component, namespace.get("pods"))) == wanted)

    pods = namespace.get("pods")
    assert not any(pod["spec"]["enableServiceLinks"] for pod in pods)
    for each in namespace.get("services,poddisruptionbudgets"):
        selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
        chosen = [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]
        assert set(map(component, chosen)) == {component(each)}


@pytest.mark.parametrize("release", ["1", "a.b", "x" * 53])
def test_any_release_name_gives_valid_names(namespace, release):
    manifests = template(MODES["triton-export"], release)
    assert "created" in namespace.kubectl("apply", "--dry-run=server", "-f-", input=manifests)


def test_pods_that_share_a_single_node_volume_share_a_node(namespace):
    provide_volume(namespace, "ReadWriteOnce")
    install(namespace, THREE_GATEWAYS)
    assert len({node for _, node in placement(namespace, 4)}) == 1
    assert not namespace.get("poddisruptionbudgets")


def test_otherwise_gateways_spread_out_and_triton_takes_the_gpu_nodes(namespace):
    provide_volume(namespace, "ReadWriteMany")
    install(namespace, MODES["triton-export"] | THREE_GATEWAYS)
    nodes = {pod for pod in placement(namespace, 6) if pod[0] != "export"}
    assert nodes == {("gateway", f"cpu-{n}") for n in "123"} | {
        ("triton", f"gpu-{n}") for n in "12"
    }
    assert names(namespace, "poddisruptionbudgets") == ["berth-gateway", "berth-triton"]


def test_an_upgrade_exports_again_only_when_it_must_and_the_volume_outlives_it(namespace):
    jobs = []
    for values in (
        {},
        {"settings": {"max-inputs": 8}},
        {"image": {"tag": "next"}},
        {"export": {"models": [{"source": "a/b"}]}},
    ):
        install(namespace, values)
        jobs += names(namespace, "jobs")
        assert jobs[-1] in json.dumps(namespace.get("deployments"))
    assert [jobs.index(job) for job in jobs] == [0, 0, 2, 3]
    namespace.helm("rollback", "berth", "1")
    assert names(namespace, "jobs") == jobs[:1]

    [claim] = namespace.get("persistentvolumeclaims")
    namespace.helm("uninstall", "berth")
    install(namespace, {})
    [again] = namespace.get("persistentvolumeclaims")
    assert again["metadata"]["uid"] == claim["metadata"]["uid"]
    assert "deletionTimestamp" not in again["metadata"]


def test_a_copy_of_the_export_pod_can_be_made_to_prune(namespace):
    install(namespace, {})
    [export] = wait_until(lambda: [name for name in names(namespace, "pods") if "export" in name])
    copy = ["--copy-to=prune", "--container=export", "--profile=restricted"]
    namespace.kubectl("debug", export, *copy, "--", "berth", "remove", "sentiment@1")
    [pod] = [pod for pod in namespace.get("pods") if pod["metadata"]["name"] == "prune"]
    [container] = pod["spec"]["containers"]
    assert container["command"] == ["berth", "remove", "sentiment@1"]
    assert {"name": "BERTH_REPO", "value": "/volume/models"} in container["env"]
    assert {"name": "repository", "mountPath": "/volume"} in container["volumeMounts"]
