"""The engine's step for an accelerator: the host stays one step ahead of the tokens it has read."""

from dataclasses import dataclass

import jax

from hloserve.runtime.decoding.work import Work, accept_draws, describe_draws, open_logits
from hloserve.runtime.engine.core import EngineCore
from hloserve.runtime.sampling.device_sampler import DeviceSampler, Drawn
from hloserve.runtime.sampling.sampler import Draw


@dataclass(frozen=True)
class _Flight:
    """A step that is queued on the device, with its draws."""

    works: list[Work]
    drawing: list[tuple[Work, Draw]]
    drawn: Drawn


class OverlappedCore(EngineCore):
    """Queues step n+1, reads step n's tokens, and only then queues the draws of step n+1.

    So a draw knows every earlier token, as grammars and penalties need, while the device still has
    a step to run. The device keeps the order of steps and copies, so a block may be shared or freed
    as soon as the last step that writes it is queued. A choice that stops wastes one row.
    """

    _sampler: DeviceSampler
    _flight: _Flight | None = None

    def step(self) -> bool:
        self._choose_resting()
        if self.scheduler.must_preempt():
            self._land()  # which may free blocks, and leaves no victim with a token unread
        flight = self._flight
        works, num_preempted = self._plan()
        if not works:
            self._land()
            return flight is not None or num_preempted > 0
        rows = [work.to_batch_row() for work in works]
        logits = self._session.run(rows, flight.drawn.token_ids if flight else None)
        self._count(rows)
        self._land()
        self._take_off(works, logits)
        return True

    def _take_off(self, works: list[Work], logits: jax.Array) -> None:
        drawing = describe_draws(open_logits(works, logits, self._sampler))
        drawn = self._sampler.start(logits, [draw for _, draw in drawing])
        self._flight = _Flight(works, drawing, drawn)
        for work in works:
            if not work.choice.done:  # else its blocks are gone, and its row is cached nowhere
                self._commit(work)
        for work, draw in drawing:
            if work.choice.num_generated + 1 < work.choice.group.max_tokens:
                work.chunk.sequence.unread = (~draw.row,)

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if flight is None:
            return
        drawing = [(work, draw) for work, draw in flight.drawing if not work.choice.done]
        token_ids = flight.drawn.tokens([draw for _, draw in drawing])
        for work in flight.works:
            work.chunk.sequence.unread = ()
        accept_draws(drawing, token_ids, flight.drawn.score)
        self._report_news(flight.works)
