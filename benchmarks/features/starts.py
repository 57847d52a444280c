"""From a new process to its first token."""

import os
import sys
import tempfile
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE, Popen

from benchmarks.features.files import with_layers
from benchmarks.features.rig import Rig, Run
from tests.serving.processes import HLOSERVE, Server

_ENGINE = """
import sys
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, Request, SamplingParams, Session
engine = Engine(Session(resolve_bundle(sys.argv[1])))
print(engine.generate([Request(range(30), SamplingParams(max_tokens=1))]), flush=True)
"""
_PYTHON = """
import sys
from hloserve import LLM, SamplingParams
hello = [{"role": "user", "content": "Hello"}]
print(LLM(sys.argv[1]).chat(hello, SamplingParams(max_tokens=1)), flush=True)
"""
_COMMANDS = {
    "Engine": [sys.executable, "-c", _ENGINE],
    "Python": [sys.executable, "-c", _PYTHON],
    "Command": [*HLOSERVE, "generate", "--prompt=Hello", "--max_tokens=1"],
}


@dataclass(frozen=True)
class Start:
    kind: str  # of model
    layers: int
    is_cold: bool  # the cache is empty, so it exports, packs and compiles

    @property
    def ways(self) -> tuple[str, ...]:
        """A cold start adds the same slow work to each, so one stands for all."""
        return ("Engine", "Command") if self.is_cold else (*_COMMANDS, "Chat")

    def warm_up(self, rig: Rig, way: str) -> None:
        rig.unload()
        if way == "Engine" and not self.is_cold:
            self.prepare(rig, way)()

    def prepare(self, rig: Rig, way: str) -> Run:
        model = with_layers(rig.models[self.kind], self.layers, rig.folder)
        cache = tempfile.mkdtemp(dir=rig.folder) if self.is_cold else str(rig.folder / "cache")

        def serve() -> int:
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
            with Server(model, HLOSERVE_CACHE_DIR=cache) as server:
                return server.call("/v1/chat/completions", body)[1]["usage"]["completion_tokens"]

        def run() -> int:
            environment = os.environ | {"HLOSERVE_CACHE_DIR": cache}
            command = [*_COMMANDS[way], str(model)]
            with Popen(command, env=environment, stdout=PIPE, stderr=DEVNULL) as process:
                assert process.stdout
                first = process.stdout.read(1)
                process.kill()
            return len(first)

        return serve if way == "Chat" else run
