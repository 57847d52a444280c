"""Adds drafts to a planned step, from the proposers that the options and the session allow."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hloserve.common.errors import HloserveError
from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.decoding.work import Work
from hloserve.runtime.engine.options import EngineOptions
from hloserve.runtime.scheduling.scheduler import Scheduler
from hloserve.runtime.scheduling.sequence import Plan
from hloserve.runtime.speculation.draft_model import DraftModel
from hloserve.runtime.speculation.prediction_head import HeadDraft
from hloserve.runtime.speculation.prompt_lookup import PromptLookup
from hloserve.runtime.speculation.proposer import Proposer
from hloserve.runtime.speculation.self_draft import SelfDraft, copy_would_pay
from hloserve.runtime.speculation.speculator import Speculator

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session


def make_drafting(session: Session, options: EngineOptions, may_overlap: bool) -> Drafting | None:
    mode = options.speculative
    # Where a step's size can change a bit, so could a draft; and drafts would end the overlap.
    is_auto = mode == "auto" and session.same_bits and not may_overlap
    is_auto &= session.config.role != "prefill"
    proposers: list[Proposer] = [PromptLookup()] if is_auto or mode == "ngram" else []
    copy = head = None
    if mode == "mtp" and not session.has_head:
        raise HloserveError(
            "speculative is mtp, but the model has no multi-token prediction head; choose auto"
        )
    if session.has_head and (mode == "mtp" or (is_auto and options.draft_model is None)):
        proposers.append(head := HeadDraft(session))
    if options.draft_model is not None:
        proposers.append(DraftModel(options.draft_model, session))
    elif mode == "self" and session.copy_obstacle:
        raise HloserveError(
            f"speculative is self, but {session.copy_obstacle}; choose ngram or off"
        )
    elif mode == "self" or (is_auto and copy_would_pay(session)):
        proposers.append(copy := SelfDraft(session, in_background=is_auto))
    if not proposers:
        return None
    free_tokens = 4 if session.platform == "cpu" else 64
    return Drafting(Speculator(proposers, options.num_speculative_tokens, free_tokens), copy, head)


class Drafting:
    def __init__(
        self, speculator: Speculator, copy: SelfDraft | None, head: HeadDraft | None
    ) -> None:
        self._speculator, self._copy, self._head = speculator, copy, head
        self.forget: Callable[[ChoiceState], None] = speculator.forget
        self.close: Callable[[], None] = speculator.close
        self._is_decode = False

    def add(
        self, works: list[Work], plan: Plan, scheduler: Scheduler, save_evicted: Callable[[], None]
    ) -> None:
        """Gives drafts to some of the decodes, and keeps the works of one token first."""
        decodes = [w for w in works if w.chunk.sequence.num_pending == 1 and w.choice.num_generated]
        self._is_decode = len(decodes) == len(works)
        if self._copy:
            self._copy.note_load(len(decodes), has_prompts=not self._is_decode)
        if not works or not self._speculator.begin(sum(work.chunk.num_tokens for work in works)):
            return
        spare, limits = min(plan.spare_tokens, plan.spare_logits), {}
        for number, work in enumerate(decodes):
            choice, share = work.choice, spare // (len(decodes) - number)
            left = choice.group.max_tokens - choice.num_generated - 1
            work.chunk = scheduler.make_room(
                work.chunk, min(self._speculator.max_length, left, share)
            )
            limits[choice] = work.chunk.num_drafts
            spare -= work.chunk.num_drafts
        save_evicted()  # a proposer may write to the new blocks
        drafts = self._speculator.draft(limits)
        for work in decodes:
            work.draft = drafts.get(work.choice, ())
        works.sort(key=lambda work: work.chunk.group(len(work.draft)))

    def observe(self, works: Sequence[Work]) -> None:
        self._speculator.observe(sum(work.num_accepted for work in works), self._is_decode)
        if self._head:
            self._head.follow(works)

    def wait(self) -> None:
        if self._copy:
            self._copy.wait()
