"""Headless Chromium on the playground, and a reverse proxy to put in front of it."""

import json
import os
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

_PROGRAMS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
]

expect.set_options(timeout=30_000)  # It only ends a test that would hang.


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread, so `asyncio.run` fails until this is left."""
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if not program:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"no browser on PATH. Install one of: {', '.join(_PROGRAMS)}.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", *_OFFLINE]
        )
        yield browser
        browser.close()


class Playground:
    def __init__(self, page):
        self.page, self.faults = page, []
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", self._note)

    def _note(self, message):
        # The browser also logs each reply that is an error, which the page has to show anyway.
        if message.type == "error" and "/v1/" not in message.location["url"]:
            self.faults.append(message.text)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def texts(self, selector):
        return self[selector].all_text_contents()

    def text(self, selector):
        return self[selector].text_content()

    def field(self, label):
        return self["#form"].get_by_role("textbox", name=label).first

    def wait(self):
        """Until the result is that of what the form holds."""
        self['#result[aria-busy="false"]'].wait_for(state="attached")

    def open(self, url):
        self.page.goto(str(url))
        self.wait()
        return self

    def choose(self, model):
        self["#model"].select_option(model)
        self.wait()

    def run(self, texts):
        for label, text in texts.items():
            self.field(label).fill(text)
        self.page.keyboard.press("Control+Enter")
        self.wait()

    def tick(self, label):
        self.page.get_by_label(label).check()
        self.wait()

    def flag(self, label, *, on=True):
        self[".flags"].get_by_label(label, exact=True).set_checked(on)
        self.wait()

    def set_threshold(self, value):
        self.page.get_by_label("Threshold").fill(str(value))
        self.wait()

    def press(self, button):
        self.page.get_by_role("button", name=button).click()
        self.wait()

    def look_again(self):
        """As a return to the tab does, which saves waiting for the next poll."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    @property
    def reply(self):
        return json.loads(self.text("#json"))

    @property
    def request(self):
        """The body in the curl command."""
        return json.loads(self.text("#curl").partition("<<'JSON'")[2].removesuffix("JSON"))

    @property
    def tags(self):
        return self["#view mark"].evaluate_all("marks => marks.map(mark => mark.dataset.tag)")

    @property
    def bars(self):
        return list(zip(self.texts(".bars .name"), self.texts(".bars .figure"), strict=True))


@contextmanager
def proxy_to(server, prefix):
    """Serves `server` under `prefix`, and nothing else."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.removeprefix(prefix) or "/"
            headers = {"Authorization": self.headers.get("Authorization", "").encode("latin-1")}
            reply = server.request(self.command, path, content=body, headers=headers)
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()
