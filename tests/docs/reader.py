"""Follows a guide as its reader would: each block in order, in an empty folder.

- `sh` and `python` blocks run, each in a new process, and must succeed. `sh norun` does not run.
- A block that starts with `berth serve` or `berth tei` keeps running, in place of the last one.
- A `text` block shows what the block before it prints. White space and decimal numbers may differ,
  and `...` stands for anything.
- The files under `data/` that the guide links to are in the folder.
"""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.docs.markdown import blocks, links
from tests.support.serving import wait_until

_INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
_STARTS_A_SERVER = re.compile(r"(\w+=\S+\s+(\\\s+)?)*berth (serve|tei)\b")
_HUB_ID = re.compile(r'(?:berth (?:export|train|serve) |--model-id |source = ")(\w[\w-]*/[\w.-]+)')
_PORT = re.compile(r"(localhost:|127\.0\.0\.1:|port[ =]|PORT=)(\d+)")


def shows(shown, printed):
    """Whether `printed` holds the parts of `shown`, in order."""

    def plain(text):
        return re.sub(r"\s", "", re.sub(r"\d+\.\d+(e-?\d+)?|\d+e-\d+", "#", text))

    pattern = ".*".join(re.escape(plain(part)) for part in shown.split("..."))
    return bool(re.search(pattern, plain(printed)))


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self._printed, self._ports, self._server = [], {}, None

    def follow(self, guide):
        text = guide.read_text(encoding="utf-8")
        code = "".join(block.code for block in blocks(text) if block.kind in _INTERPRETERS)
        for model in set(_HUB_ID.findall(code)):
            hf_hub_download(model, "config.json")  # Skips the test if the hub lacks the model.
        for link in links(text):
            if link.startswith("data/"):
                shutil.copy(guide.parent / link, self.folder)
        printed = None
        for block in blocks(text):
            where = f"{guide.name}, line {block.line}"
            if block.kind == "text":
                assert printed is not None, f"{where} shows the output of no block"
                assert shows(self._with_own_ports(block.code), printed), f"{where}:\n{printed}"
            elif block.kind == "sh" and _STARTS_A_SERVER.match(block.code):
                printed = self._serve(block.code)
            elif block.kind in _INTERPRETERS:
                printed = self.run(block.code, block.kind)
                self._printed.append((block.code, printed))
            else:
                printed = None

    def run(self, code, kind="sh"):
        """Returns standard output and standard error together, as a terminal shows them."""
        process = self._start(code, kind, subprocess.PIPE)
        try:
            printed = process.communicate(timeout=600)[0]
        finally:
            _end(process)
        assert process.returncode == 0, f"{code}\n{printed}"
        return printed

    def printed_by(self, words):
        """The output of the guide's last block that holds `words`."""
        return [printed for code, printed in self._printed if words in code][-1]

    def url(self, path, port=8000):
        return f"http://localhost:{self._port(str(port))}{path}"

    def close(self):
        if self._server:
            _end(self._server)
            self._server = None

    def _serve(self, code):
        self.close()
        log = self.folder.with_suffix(".log")
        with log.open("w") as output:
            self._server = self._start(code, "sh", output)

        def is_serving():
            assert self._server.poll() is None, f"{code}\n{log.read_text()}"
            return "Serving on" in log.read_text()

        wait_until(is_serving, 600)
        return log.read_text()

    def _start(self, code, kind, output):
        own = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "BERTH_HTTP_PORT": self._port("8000"),
            "BERTH_GRPC_PORT": self._port("8001"),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        return subprocess.Popen(
            [*_INTERPRETERS[kind], self._with_own_ports(code)],
            cwd=self.folder,
            env=os.environ | own,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def _with_own_ports(self, code):
        return _PORT.sub(lambda found: found[1] + self._port(found[2]), code)

    def _port(self, written):
        """A free port in place of the guide's. It is below those that other tests get for 0."""
        while written not in self._ports:
            port = random.SystemRandom().randrange(20000, 30000)
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("127.0.0.1", port))
                self._ports[written] = str(port)
        return self._ports[written]


def _end(process):
    """Ends a block's shell and all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
