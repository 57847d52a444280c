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
    def __init__(self, session: "Session", engine: "Engine", jobs: JobBuilder) -> None:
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
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(batch)
        if len(each) != len(batch) or not all(isinstance(item, SamplingParams) for item in each):
            raise HloserveError(f"params must be one SamplingParams, or a list of {len(batch)}")
        ranks = priority if isinstance(priority, Sequence) else [priority] * len(batch)
        if len(ranks) != len(batch):
            raise HloserveError(f"priority must be one whole number, or a list of {len(batch)}")
        loras = lora if isinstance(lora, list | tuple) else [lora] * len(batch)
        if len(loras) != len(batch):
            raise HloserveError(f"lora must be one name, or a list of {len(batch)}")
        preparation.reads_paths = True
        build, jobs = functools.partial(self._jobs.build, preparation=preparation), []
        for index, prompt in enumerate(batch):
            try:
                job = build(prompt, each[index], cache_salt, priority=ranks[index])
                jobs.append(job.with_lora(loras[index]))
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
