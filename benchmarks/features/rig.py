"""One model behind every interface: in this process, in a server, and in a batch job."""

import json
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, Protocol

from benchmarks.features.files import write_adapters
from hloserve import LLM
from tests.serving.processes import HLOSERVE, Server

WAYS = ("Engine", "Python", "Completions", "Chat", "Responses", "Messages", "Retrieval", "Command")
Body = dict[str, Any]
Run = Callable[[], int]  # returns how many tokens or values it got
# An image is one tile, so that only reading it grows.
_OPTIONS: dict[str, Body] = {"vision": {"max_image_tokens": 64}}


class Load(Protocol):
    @property
    def ways(self) -> Collection[str]: ...

    def warm_up(self, rig: Rig, way: str) -> None: ...

    def prepare(self, rig: Rig, way: str) -> Run:
        """Does all that is not timed."""


class Served(ExitStack):
    """Each interface starts when it is first used. None drafts, so that all do the same work."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._model, self._options = model, {"speculative": "off", **options}
        self._flags = [
            f"--{name}={','.join(value) if isinstance(value, list) else value}"
            for name, value in self._options.items()
        ]

    @cached_property
    def llm(self) -> LLM:
        return self.enter_context(LLM(self._model, **self._options))

    @cached_property
    def _server(self) -> Server:
        return self.enter_context(Server(self._model, *self._flags))

    @cached_property
    def _job(self) -> Popen[str]:
        command = [*HLOSERVE, "generate", self._model, "--input=/dev/stdin", *self._flags]
        job = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True)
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
        stdin, stdout = self._job.stdin, self._job.stdout
        assert stdin and stdout
        with ThreadPoolExecutor(1) as pool:  # both pipes may fill
            results = pool.submit(lambda: [stdout.readline() for _ in lines])
            print(*map(json.dumps, lines), sep="\n", file=stdin, flush=True)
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
            model, options = self.models[kind], dict(_OPTIONS.get(kind, {}))
            if with_adapters:
                options["lora_modules"] = write_adapters(model, self.folder)
            self._served[key] = Served(model, options)
        return self._served[key]

    def unload(self) -> None:
        while self._served:
            self._served.popitem()[1].close()
