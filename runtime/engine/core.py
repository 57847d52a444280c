"""One step of the engine: plan, run, sample, report. It belongs to a single thread."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hloserve.runtime.decoding.state import ChoiceGroup, ChoiceState
from hloserve.runtime.decoding.work import Work, decode
from hloserve.runtime.engine.drafting import Drafting
from hloserve.runtime.engine.host_share import HostShare
from hloserve.runtime.engine.image_feed import ImageFeed
from hloserve.runtime.engine.kv_mover import KVMover
from hloserve.runtime.engine.options import EngineOptions
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.requests.outputs import FinishReason
from hloserve.runtime.sampling.sampler import Sampler
from hloserve.runtime.scheduling.budget import StepLimits
from hloserve.runtime.scheduling.keepers import NO_LIMIT, make_keepers
from hloserve.runtime.scheduling.scheduler import Scheduler
from hloserve.runtime.scheduling.sequence import Plan, TokenSequence

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session

logger = logging.getLogger(__name__)


class EngineCore:
    def __init__(
        self,
        session: Session,
        options: EngineOptions,
        sampler: Sampler,
        drafting: Drafting | None,
        post: Callable[[Callable[[], None]], None],  # runs a call on this thread, between steps
    ) -> None:
        config = session.config
        self._session, self._sampler, self._drafting = session, sampler, drafting
        self.counts: Counter[str] = Counter()  # keyed by the fields of `EngineStats`
        self.num_finished = 0  # choices
        keep_idle = options.enable_prefix_caching
        keepers = make_keepers(config.pool_sizes, config.block_size, config.window, keep_idle)
        self.pools = [keeper.pool for keeper in keepers]
        self.mover = KVMover(session, options, keepers, self.counts, post)
        limits = StepLimits(
            config.block_size,
            config.max_num_batched_tokens,
            config.max_num_seqs,
            config.max_num_logits,
        )
        self.images = ImageFeed(
            session.encode, self.counts, post, lambda group, error: self.end(group, "error", error)
        )
        self.scheduler = Scheduler(limits, keepers, self._start_load, self._ready)
        self._host_share, self._planned_s = HostShare(), 0.0
        self._groups: dict[ChoiceGroup, None] = {}
        self._choices: dict[TokenSequence, ChoiceState] = {}  # those in the scheduler

    def add(self, group: ChoiceGroup) -> None:
        self._groups[group] = None
        self._start(group.choices[0], first=False)

    def end(self, group: ChoiceGroup, reason: FinishReason, error: Exception | None = None) -> None:
        """Ends the group's unfinished choices."""
        for choice in group.choices:
            if not choice.done:
                choice.finish_reason, choice.error = reason, error
                self._report(choice)

    def abandon(self, reason: FinishReason, error: Exception | None) -> None:
        """Ends every group without touching the scheduler, which may be what failed."""
        self._choices.clear()
        for group in list(self._groups):
            self.end(group, reason, error)

    def step(self) -> bool:
        """Returns false if nothing can happen until a posted call has run."""
        self._choose_resting()
        works, num_preempted = self._plan()
        if not works:
            return num_preempted > 0
        self._run(works)
        for work in works:
            self._commit(work)
        self._report_news(works)
        return True

    def _choose_resting(self) -> None:
        self._host_share.rest(self._choices[s] for s in self.scheduler.running if not s.loading)

    def _plan(self) -> tuple[list[Work], int]:
        """The step's works, and how many sequences were preempted for them."""
        self._planned_s = time.perf_counter()
        plan = self.scheduler.plan()
        self.counts["preemptions"] += plan.num_preempted
        works = self._assign(plan)
        self.mover.save_evicted()
        if self._drafting:
            self._drafting.add(works, plan, self.scheduler, self.mover.save_evicted)
        return works, plan.num_preempted

    def _run(self, works: list[Work]) -> None:
        rows = [work.to_batch_row() for work in works]
        decode(works, self._session.run(rows), self._sampler)
        self._count(rows)
        if self._drafting:
            self._drafting.observe(works)

    def _count(self, rows: list[BatchRow]) -> None:
        self.counts["steps"] += 1
        self.counts["computed_tokens"] += sum(len(row.token_ids) for row in rows)

    def _assign(self, plan: Plan) -> list[Work]:
        works = []
        for chunk in plan.chunks:
            choice = self._choices[chunk.sequence]
            choice.scheduled_s = choice.scheduled_s or time.perf_counter()
            if choice.group.cached_tokens is None:
                choice.group.cached_tokens = chunk.start
                self.counts["prompt_tokens"] += choice.group.num_prompt_tokens
                self.counts["cached_tokens"] += chunk.start
            works.append(Work(choice, chunk))
        return works

    def _commit(self, work: Work) -> None:
        self.scheduler.commit(work.chunk, work.num_accepted)
        if work.choice.features and work.chunk.end >= work.chunk.sequence.tiles[-1].end:
            self.images.forget(work.choice)
        if work.draft:
            self.counts["draft_tokens"] += len(work.draft)
            self.counts["accepted_draft_tokens"] += work.num_accepted

    def _report_news(self, works: list[Work]) -> None:
        choices = [work.choice for work in works]
        self._host_share.charge(choices, time.perf_counter() - self._planned_s)
        for choice in choices:
            if choice.has_news and not choice.done:
                self._report(choice)
                if choice.error is not None:
                    self.end(choice.group, "error", choice.error)

    def _report(self, choice: ChoiceState) -> None:
        group = choice.group
        healthy = choice.finish_reason not in ("abort", "error")
        if healthy and not group.choices[-1].started:
            for sibling in reversed(group.choices[1:]):
                self._start(sibling, first=True)
        output = choice.take_output(self._retire(choice, healthy) if choice.finish_reason else None)
        self.counts["generated_tokens"] += len(output.token_ids)
        try:
            group.on_output(output)
        except Exception as error:
            logger.exception("A request's on_output failed, so the request ends")
            group.on_output = lambda output: None
            self.end(group, "error", error)

    def _start(self, choice: ChoiceState, first: bool) -> None:
        sequence = choice.start()
        self._choices[sequence] = choice
        self.scheduler.add(sequence, first)

    def _retire(self, choice: ChoiceState, healthy: bool) -> dict[str, Any] | None:
        """Frees a finished choice, and returns its lease if it has one."""
        group, lease = choice.group, None
        self.num_finished += 1
        if all(other.done or other is choice for other in group.choices):
            del self._groups[group]
        if not choice.started or self._choices.pop(choice.sequence, None) is None:
            return None
        if healthy and group.request.export_kv and choice.index == 0:
            lease = self.mover.export(group, choice.sequence)
        if choice.finish_reason == "error":  # its own blocks may hold a NaN
            cached = (group.cached_tokens or 0) // self._session.config.block_size
            self.scheduler.forget(choice.sequence, cached)
        else:
            self.mover.save(choice.sequence)
        self.scheduler.remove(choice.sequence)
        self.images.forget(choice)
        if self._drafting:
            self._drafting.forget(choice)
        return lease

    def _ready(self, sequence: TokenSequence) -> int:
        return self.images.ready(self._choices[sequence]) if sequence.tiles else NO_LIMIT

    def _start_load(self, sequence: TokenSequence, cached: int) -> bool:
        group = self._choices[sequence].group
        return self.mover.load(
            group, sequence, cached, lambda: self.scheduler.finish_load(sequence)
        )
