"""What the requests of every protocol share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from hloserve.common.errors import HloserveError
from hloserve.serving.limits import MAX_TOKENIZE_TOKENS
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.prompt.prompts import Prompt
from hloserve.serving.server.bodies import ModelBody, Object
from hloserve.serving.server.defaults import Defaults
from hloserve.serving.server.errors import CodedError
from hloserve.serving.server.guards import Admission, json_reply
from hloserve.serving.server.metrics import Metrics

_BUSY_LOAD, _BUSY_PAUSE_S = 8, 0.05
_LARGE_BODY_BYTES = 2**16


@dataclass(frozen=True)
class Service:
    llm: LLM
    model_names: Sequence[str]
    admission: Admission
    metrics: Metrics
    defaults: Defaults

    def __post_init__(self) -> None:
        if shared := set(self.llm.lora_names) & set(self.model_names):
            raise HloserveError(f"{min(shared)} names both the model and an adapter; rename one")

    async def prepare[T](self, work: Callable[[Preparation], T], request: Request) -> T:
        """Runs `work` on a thread that suits the body's size."""
        return await self.llm.lanes.run(work, len(await request.body()) > _LARGE_BODY_BYTES)

    async def answer(self, work: Callable[[Preparation], Object], request: Request) -> Response:
        """For a request that needs no engine. The work stops if its client leaves."""
        return await json_reply(request, self.prepare(lambda p: to_json(work(p)), request))

    def tokenize(self, prompt: Prompt, body: ModelBody, preparation: Preparation) -> list[int]:
        """The tokens that a generation would start from, even if they pass the context."""
        self.check_model(body)
        prompt, adds = self.defaults.for_prompt(prompt), body.add_special_tokens
        tokens = (
            self.llm.jobs.encode(prompt, self._most_tokens, adds, preparation)[0] if prompt else []
        )
        self.check_tokens("prompt", tokens)
        return tokens

    def check_tokens(self, name: str, tokens: Sequence[int]) -> None:
        vocab_size, limit = self.llm.jobs.vocab_size, self._most_tokens
        if len(tokens) > limit:
            raise HloserveError(f"{name} has {len(tokens):,} tokens; the limit here is {limit:,}")
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise HloserveError(f"{name} has an id that is not from 0 to {vocab_size - 1:,}")

    @property
    def _most_tokens(self) -> int:
        return max(self.llm.jobs.max_model_len, MAX_TOKENIZE_TOKENS)

    def pause_s(self) -> float:
        """Under load, a chunk for every token of a fast model takes a tenth of the kernels' CPU."""
        return _BUSY_PAUSE_S if self.admission.load >= _BUSY_LOAD else 0

    def check_alive(self) -> None:
        if self.llm.runner.failure is not None:
            raise HTTPException(503, "the engine has died; see the server's log, and restart it")

    def check_model(self, body: ModelBody) -> str:
        """Returns the name to answer under."""
        if body.model and body.model not in (*self.model_names, *self.llm.lora_names):
            served = self.model_names[0]
            message = f"model {body.model!r:.200} is not served here; use {served!r}"
            raise CodedError(404, "model_not_found", message)
        return body.model or self.model_names[0]
