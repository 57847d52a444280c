"""Drives Chromium through chromedriver's own HTTP protocol."""

import shutil
from contextlib import contextmanager

import pytest

from tests.serving.processes import Process, free_port, wait_until

ENTER, SHIFT, ESCAPE = "\ue007", "\ue008", "\ue00c"
_FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
# It talks to the server under test and to nothing else.
_FLAGS += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
_FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


class Browser:
    def __init__(self, driver, program):
        options = {"goog:chromeOptions": {"binary": program, "args": _FLAGS}}
        options["goog:loggingPrefs"] = {"browser": "ALL"}
        self._driver, self._session = driver, ""
        self._session = "/" + self.do("", capabilities={"alwaysMatch": options})["sessionId"]

    def do(self, command, /, **body):
        status, reply = self._driver.call(f"/session{self._session}{command}", body)
        assert status == 200, reply
        return reply["value"]

    def evaluate(self, expression):
        return self.do("/execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        """Waits until something matches."""
        found = f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent)"
        return wait_until(lambda: self.evaluate(found), 60)

    def click(self, selector):
        self.do(f"/element/{self._find(selector)}/click")

    def type(self, selector, keys):
        self.do(f"/element/{self._find(selector)}/value", text=keys)

    def _find(self, selector):
        self.texts(selector)
        (element,) = self.do("/element", using="css selector", value=selector).values()
        return element


@contextmanager
def chromium(folder):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver: apt install chromium-driver")
    port = free_port()
    with Process([driver, f"--port={port}"], TMPDIR=str(folder), HOME=str(folder)) as process:
        process.port = port
        wait_until(lambda: "started successfully" in process.log())
        yield Browser(process, program)
