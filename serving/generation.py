"""Generates replies on an engine."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.prompt.prompts import Prompt
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.stream import Observer, Stream
from hloserve.serving.reply.wakeups import Wakeups

if TYPE_CHECKING:
    from hloserve.runtime.engine.engine import Engine
    from hloserve.runtime.execution.session import Session

Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int]  # a lower one runs sooner
Lora = str | Sequence[str | None] | None  # a name in `lora_modules`, or none for the base model


class Generation:
    def __init__(self, session: Session, engine: Engine, jobs: JobBuilder) -> None:
        self.session, self.engine, self._jobs, self._wakeups = session, engine, jobs, Wakeups()

    def build(
        self,
        batch: Sequence[Prompt],
        params: Params,
        cache_salt: str | None,
        priority: Priority,
        lora: Lora,
        preparation: Preparation,
    ) -> list[Job]:
        """Checks the whole batch, so that none of it starts if a part is refused."""
        params = SamplingParams() if params is None else params
        each = _for_each(batch, "params", "SamplingParams", params)
        if not all(isinstance(item, SamplingParams) for item in each):
            raise HloserveError(f"params must be one SamplingParams, or a list of {len(batch)}")
        ranks = _for_each(batch, "priority", "whole number", priority)
        loras = _for_each(batch, "lora", "name", lora)
        preparation.reads_paths = True
        build = functools.partial(self._jobs.build, cache_salt=cache_salt, preparation=preparation)
        jobs = []
        for index, prompt in enumerate(batch):
            try:
                jobs.append(build(prompt, each[index], priority=ranks[index], lora=loras[index]))
                self.engine.check(jobs[-1].request)
            except HloserveError as error:
                error.args = (f"prompts[{index}]: {error}",) if len(batch) > 1 else error.args
                raise
        return jobs

    def submit(
        self,
        jobs: Sequence[Job],
        whole: bool,
        observer: Observer | None,
        preparation: Preparation | None,
    ) -> Stream:
        stream = Stream(self.engine, self._wakeups, jobs, whole, observer)
        if preparation:  # its caller may leave before the stream reaches it
            preparation.on_abandon(stream.abort)
        return stream


def as_batch(prompts: Any) -> list[Prompt]:
    """One prompt or many, as a list. Iterators are read here, once."""
    is_batch = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
    batch = list(prompts) if is_batch else [prompts]
    if batch and isinstance(batch[0], Integral):
        return [batch]
    return [list(prompt) if isinstance(prompt, Iterator) else prompt for prompt in batch]


def _for_each(batch: Sequence[Prompt], name: str, kind: str, given: Any) -> Sequence[Any]:
    """One value for all prompts, or one for each."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * len(batch)
    if len(given) != len(batch):
        raise HloserveError(f"{name} must be one {kind}, or a list of {len(batch)}")
    return given
