"""Builds an image and runs it as an engine would: as its user, as process 1, on a read-only root.

buildah alone can neither make the root read-only nor pass a signal on. The network is the host's.
"""

import json
import os
import secrets
import shlex
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.deploy.programs import find, run
from tests.support.serving import Server

ON_LOOPBACK = {"BERTH_HOST": "127.0.0.1", "BERTH_HTTP_PORT": "0", "BERTH_GRPC_PORT": "0"}


@contextmanager
def built(context, *flags):
    if os.geteuid():
        pytest.fail("Running an image takes root, for its mounts and its user.", pytrace=False)
    name = f"localhost/berth-check:{secrets.token_hex(4)}"
    run("buildah", "build", f"--tag={name}", *flags, context)
    try:
        with unpacked(name) as image:
            yield image
    finally:
        run("buildah", "rmi", name)


@contextmanager
def unpacked(name):
    container = run("buildah", "from", name).strip()
    try:
        config = json.loads(run("buildah", "inspect", container))["OCIv1"]["config"]
        yield Image(name, Path(run("buildah", "mount", container).strip()), config)
    finally:
        run("buildah", "rm", container)


def scratch(folder):
    """As an emptyDir or a new volume is."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    return folder


class Image:
    def __init__(self, name, root, config):
        self.name, self.root, self.config = name, root, config

    def run(self, *arguments, **options):
        with self.started(*arguments, **options) as container:
            return container.wait(), container.log.read_text()

    @contextmanager
    def serving(self, *arguments, env=None, **options):
        with (
            self.started(*arguments, env=(env or {}) | ON_LOOPBACK, **options) as container,
            container.server() as server,
        ):
            yield server

    @contextmanager
    def started(self, *arguments, entrypoint=None, env=None, mounts=()):
        """Each mount is (source, target, "ro" or "rw")."""
        command = [
            *(entrypoint or self.config["Entrypoint"]),
            *(arguments or ([] if entrypoint else self.config.get("Cmd") or [])),
        ]
        variables = [*self.config["Env"], *(f"{key}={value}" for key, value in (env or {}).items())]
        steps = [
            *self._mounting(mounts),
            [
                *("exec", "chroot", f"--userspec={self.config['User']}", self.root),
                *("env", "-i", f"--chdir={self.config.get('WorkingDir') or '/'}", *variables),
                *command,
            ],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        isolated = [find("unshare"), "--mount", "--pid", "--fork"]
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(
                [*isolated, "sh", "-c", script], stdout=log, stderr=log, process_group=0
            )
            try:
                yield Container(process, Path(log.name))
            finally:
                if (
                    process.poll() is None
                ):  # unshare's --kill-child is lost with the change of user.
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _mounting(self, mounts):
        names = [(Path(path), path, "ro") for path in ("/etc/hosts", "/etc/resolv.conf")]
        yield ["mount", "--bind", "-o", "ro", self.root, self.root]
        yield ["mount", "-t", "proc", "proc", self.root / "proc"]
        yield ["mount", "--rbind", "/dev", self.root / "dev"]
        yield ["mount", "-t", "tmpfs", "shm", self.root / "dev/shm"]
        yield ["mount", "--bind", "-o", "ro", "/sys", self.root / "sys"]
        for source, target, mode in [*names, *mounts]:
            point = self.root / target.lstrip("/")
            (point if source.is_dir() else point.parent).mkdir(parents=True, exist_ok=True)
            point.touch()
            yield ["mount", "--bind", "-o", mode, source, point]


class Container:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def server(self):
        return Server(self.process, self.log)

    def terminate(self):
        [first] = psutil.Process(self.process.pid).children()
        first.terminate()

    def wait(self):
        return self.process.wait(600)
