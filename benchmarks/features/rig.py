"""One model behind every interface: in this process, in a server, and in a batch job."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from benchmarks.features.files import write_adapters
from hloserve import LLM
from tests.serving.processes import HLOSERVE, Server

WAYS = ("Engine", "Python", "Completions", "Chat", "Responses", "Messages", "Retrieval", "Command")
Body = dict[str, Any]
Run = Callable[[], int]  # returns how many tokens or values it got


class Load(Protocol):
    @property
    def ways(self) -> Collection[str]: ...

    def warm_up(self, rig: "Rig", way: str) -> None: ...

    def prepare(self, rig: "Rig", way: str) -> Run:
        """Does all that is not timed."""


class Served(ExitStack):
    """Each interface starts when it is first used. None drafts, so that all do the same work."""

    def __init__(self, model: str, adapters: Mapping[str, Path]) -> None:
        super().__init__()
        self._model, self._adapters = model, adapters

    @cached_property
    def llm(self) -> LLM:
        return self.enter_context(LLM(self._model, lora_modules=self._adapters, speculative="off"))

    @cached_property
    def _server(self) -> Server:
        adapters = ",".join(f"{name}={path}" for name, path in self._adapters.items())
        flags = [f"--lora_modules={adapters}"] if adapters else []
        return self.enter_context(Server(self._model, "--speculative=off", *flags))

    @cached_property
    def _job(self) -> subprocess.Popen[str]:
        command = [*HLOSERVE, "generate", self._model, "--input=/dev/stdin", "--speculative=off"]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        job = subprocess.Popen(command, stderr=subprocess.DEVNULL, text=True, **pipes)
        self.callback(job.communicate)
        return job

    def post(self, path: str, bodies: Sequence[Body]) -> list[bytes]:
        """All at once. The replies are not parsed, which leaves the cores to the server."""
        with ExitStack() as stack:
            sent = [stack.enter_context(closing(self._server.send(path, b))) for b in bodies]
            replies = [(r.status, r.read()) for r in (each.getresponse() for each in sent)]
        for status, data in replies:
            if status != 200:
                raise SystemExit(f"{path} answered {status}: {data!r}")
        return [data for _, data in replies]

    def batch(self, lines: Sequence[Body]) -> list[str]:
        """Gives more lines to a job that is running, so its start is no part of the time."""
        assert self._job.stdin and self._job.stdout
        with ThreadPoolExecutor(1) as pool:  # both pipes may fill
            results = pool.submit(lambda: [self._job.stdout.readline() for _ in lines])
            print(*map(json.dumps, lines), sep="\n", file=self._job.stdin, flush=True)
            return results.result()


class Rig(ExitStack):
    """`models` are by their kind, as a feature names it. Only one is loaded at a time."""

    def __init__(self, models: Mapping[str, str]) -> None:
        super().__init__()
        self.models, self.folder = models, Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._served: dict[tuple[str, bool], Served] = {}
        self.callback(self.unload)

    def served(self, kind: str, with_adapters: bool = False) -> Served:
        if (key := (kind, with_adapters)) not in self._served:
            self.unload()
            model = self.models[kind]
            adapters = write_adapters(model, self.folder) if with_adapters else {}
            self._served[key] = Served(model, adapters)
        return self._served[key]

    def unload(self) -> None:
        while self._served:
            self._served.popitem()[1].close()
