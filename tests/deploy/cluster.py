"""A throw-away Kubernetes control plane on loopback. It has no kubelet, so no pod ever runs."""

import json
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme

from load_tests.processes import free_port
from tests.deploy.programs import attempt, run, started
from tests.support.serving import wait_until

_CONTROLLERS = "deployment,replicaset,job,garbagecollector,serviceaccount,persistentvolume-binder"


class Cluster:
    def __init__(self, kubeconfig, namespace="default"):
        self._kubeconfig, self.namespace = kubeconfig, namespace
        self._flags = [f"--kubeconfig={kubeconfig}", f"--namespace={namespace}"]
        self._cache = f"--cache-dir={kubeconfig.parent / 'cache'}"

    def kubectl(self, *arguments, through=run, **options):
        return through("kubectl", *self._flags, self._cache, *arguments, **options)

    def helm(self, *arguments, **options):
        return run("helm", *self._flags, *arguments, **options)

    def create(self, kind, name, labels=None, **body):
        metadata = {"name": name, "labels": labels or {}}
        resource = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **body}
        self.kubectl("create", "-f-", input=json.dumps(resource))

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def restricted_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        levels = {f"pod-security.kubernetes.io/{how}": "restricted" for how in ("enforce", "warn")}
        self.create("Namespace", name, levels)
        namespace = Cluster(self._kubeconfig, name)
        wait_until(lambda: namespace.get("serviceaccounts"))
        return namespace


@contextmanager
def control_plane(folder):
    etcd, port, token = f"http://127.0.0.1:{free_port()}", free_port(), secrets.token_hex(16)
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (kubeconfig := folder / "kubeconfig").write_text(json.dumps(config))
    kubeconfig.chmod(0o600)
    cluster = Cluster(kubeconfig)

    with ExitStack() as stack:

        def start(program, *flags):
            return stack.enter_context(started(folder / f"{program}.log", program, *flags))

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
            "--unsafe-no-fsync",
        )
        api = start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={pem}",
            f"--tls-private-key-file={pem}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={pem}",
            f"--service-account-signing-key-file={pem}",
            f"--service-account-issuer={server['server']}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
            # With no kubelet, a node would stay tainted as not ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )

        def ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()
            return cluster.kubectl("get", "--raw=/readyz", through=attempt).returncode == 0

        wait_until(ready, 180)
        alone = [f"--kubeconfig={kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        start(
            "kube-controller-manager",
            *alone,
            f"--controllers={_CONTROLLERS}",
            f"--flex-volume-plugin-dir={folder / 'plugins'}",
        )
        start("kube-scheduler", *alone)
        definitions = Path(__file__).with_name("monitoring_crds.yml")
        cluster.kubectl("create", "-f", definitions)
        cluster.kubectl("wait", "--for=condition=Established", "-f", definitions)
        yield cluster
