"""What the requests of every protocol share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from hloserve.serving.llm import LLM
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.bodies import ModelBody
from hloserve.serving.server.errors import UnknownModel
from hloserve.serving.server.guards import Admission
from hloserve.serving.server.metrics import Metrics

T = TypeVar("T")

_BUSY_LOAD, _BUSY_PAUSE_S = 8, 0.05
_LARGE_BODY_BYTES = 2**16


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    llm: LLM
    model_names: Sequence[str]
    admission: Admission
    metrics: Metrics

    async def prepare(self, work: Callable[[Preparation], T], request: Request) -> T:
        """Runs `work` on a thread that suits the body's size."""
        return await self.llm.lanes.run(work, len(await request.body()) > _LARGE_BODY_BYTES)

    def pause_s(self) -> float:
        """Under load, a chunk for every token of a fast model takes a tenth of the kernels' CPU."""
        return _BUSY_PAUSE_S if self.admission.load >= _BUSY_LOAD else 0

    def check_alive(self) -> None:
        if self.llm.engine.failure is not None:
            raise HTTPException(503, "the engine has died; see the server's log, and restart it")

    def check_model(self, body: ModelBody) -> str:
        """Returns the name to answer under."""
        if body.model and body.model not in self.model_names:
            served = self.model_names[0]
            raise UnknownModel(404, f"model {body.model!r:.200} is not served here; use {served!r}")
        return body.model or self.model_names[0]
