"""Real server processes on free loopback ports."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import psutil

HLOSERVE = [sys.executable, "-m", "hloserve.cli.main"]
KEY = "a-key-for-tests"


def wait_until(condition, timeout_s=120):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "gave up waiting"
        time.sleep(0.02)
    return result


def trial_processes():
    """Those that try this process's grammars, and are alive."""
    alive = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in alive if "trial.py" in "".join(each.cmdline())]


def end_idle_trials():
    for process in trial_processes():
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its owner collects it


def free_port(count=1):
    """The first of `count` free ports in a row, below those that the system hands out itself."""
    while True:
        first = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


class Endpoint:
    """Calls an HTTP server."""

    def __init__(self, port):
        self.port = port

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def send(self, path, body=None, **headers):
        """Sends a request, and returns the connection without waiting for the response."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        """Returns the status and the body, parsed if it is JSON."""
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = "json" in response.getheader("Content-Type", "")
        return response.status, json.loads(text, parse_constant=_not_json) if is_json else text

    def metric(self, name):
        lines = self.call("/metrics")[1].splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]
        assert values, f"there is no metric {name}"
        return sum(values)

    def wait_until_idle(self):
        """Waits until no request is open and no block is held."""
        busy = ("vllm:num_requests_running", "vllm:num_requests_waiting", "hloserve_kv_used_blocks")
        wait_until(lambda: not (self.call("/get_load")[1]["load"] or any(map(self.metric, busy))))

    def wait_until_healthy(self):
        def is_healthy():
            with suppress(ConnectionError):
                return self.call("/health")[0] == 200

        wait_until(is_healthy)


class Process(Endpoint):
    """An HTTP server that is killed, with its children, when its `with` block ends."""

    def __init__(self, command, **environment):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=self._log,
            env=os.environ | environment,
            process_group=0,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    def log(self):
        return Path(self._log.name).read_text()


class Server(Process):
    """`hloserve serve`, with a key. It starts in the background, and its first use waits for it."""

    def __init__(self, model, *flags, program=HLOSERVE, **environment):
        command = [*program, "serve", f"--model={model}", "--port=0", "--served_model_name=tiny"]
        super().__init__([*command, f"--api_key={KEY}", *flags], **environment)

    @cached_property
    def port(self):
        def announced():
            assert self.process.poll() is None, self.log()
            return re.search(r"Serving at http://127.0.0.1:(\d+)/", self.log())

        return int(wait_until(announced)[1])


def _not_json(constant):
    raise AssertionError(f"the response holds {constant}")
