"""Drafts with a smaller model that has the same tokenizer."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import DRAFT_FILE, CacheKind
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import Program, load_program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from hloserve.runtime.sampling.device_sampler import default_sampler
from hloserve.runtime.sampling.sampler import Draw
from hloserve.runtime.scheduling.block_pool import BlockPool
from hloserve.runtime.speculation.proposer import Drafts, Guess, draw_guesses

# Drafting pays only under a light load, so its pool and batch stay small. A choice that does not
# fit is decoded without drafts.
MAX_BLOCKS = 512
MAX_ROWS = 16


def draft_bytes(bundle: Path, is_head: bool = False) -> int:
    """The most that a draft model's weights and pool take. Its target's session leaves it free."""
    program = load_program(bundle, DRAFT_FILE if is_head else None)
    _refuse_state(program)
    config = SessionConfig.from_program(program, SessionOptions(num_blocks=MAX_BLOCKS))
    weights = sum(p.type.size_bytes for p in scan(program.signature).weights)
    exact = weights + config.pool_bytes
    return exact + exact // 16  # an allocator rounds each array up


def _refuse_state(program: Program) -> None:
    if CacheKind.STATE in scan(program.signature).cache_kinds:
        raise HloserveError(
            "draft_model keeps a recurrent state, which only the model itself may; choose another, "
            "or leave drafting to --speculative"
        )


@dataclass(slots=True)
class _Mirror:
    """A choice's tokens as the draft model knows them: the final ones, then its last draft."""

    token_ids: array = field(default_factory=lambda: array("i"))
    num_final: int = 0
    num_computed: int = 0
    block_ids: list[int] = field(default_factory=list)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed

    def follow(self, final: array) -> None:
        """Keeps the KV of drafts that proved right. The last token is always run, for logits."""
        agreed, limit = self.num_final, min(self.num_computed, len(final) - 1)
        while agreed < limit and self.token_ids[agreed] == final[agreed]:
            agreed += 1
        self.token_ids[self.num_final :] = final[self.num_final :]
        self.num_final, self.num_computed = len(final), min(agreed, limit)


class DraftModel:
    def __init__(self, bundle: Path, target: Session) -> None:
        program = load_program(bundle)
        _refuse_state(program)
        options = SessionOptions(
            num_blocks=min(
                MAX_BLOCKS, target.config.max_num_seqs * target.config.max_blocks_per_seq
            ),
            max_num_seqs=min(MAX_ROWS, target.config.max_num_seqs),
            platform=target.platform,
            quantization=None if program.signature.stored_bits else target.options.quantization,
            calibration="none",  # it changes no output, so nobody should wait for it
            threads=target.options.threads,
        )
        try:
            self._session = Session(bundle, options)
        except HloserveError as error:
            raise HloserveError(
                f"draft_model cannot be loaded beside the model: {error}"
            ) from error
        self._config = config = self._session.config
        if config.vocab_size != target.config.vocab_size:
            self._session.close()
            raise HloserveError(
                f"draft_model has a vocabulary of {config.vocab_size:,} tokens, but the model has "
                f"{target.config.vocab_size:,}; choose one with the same tokenizer"
            )
        self._sampler = default_sampler(self._session)
        self.round_cost = self._session.weight_bytes / target.weight_bytes
        self._pool = BlockPool(config.num_blocks)
        self._mirrors: dict[ChoiceState, _Mirror] = {}

    def guess(self, drafts: Drafts) -> Mapping[ChoiceState, Guess]:
        max_rows = min(self._config.max_num_seqs, self._config.max_num_logits)
        active = [choice for choice, draft in drafts.items() if self._prepare(choice, draft)]
        return self._run_round(active[:max_rows]) if active else {}

    def forget(self, choice: ChoiceState) -> None:
        if mirror := self._mirrors.pop(choice, None):
            self._pool.release(mirror.block_ids)

    def close(self) -> None:
        self._session.close()

    def _prepare(self, choice: ChoiceState, draft: Sequence[int]) -> bool:
        """Brings the choice's mirror up to date, if there is room for it and its draft."""
        length = len(choice.sequence.token_ids) + len(draft)
        mirror = self._mirrors.setdefault(choice, _Mirror())
        missing = -(-length // self._config.block_size) - len(mirror.block_ids)
        if length > self._config.max_model_len or missing > self._pool.num_free:
            self.forget(choice)
            return False
        mirror.block_ids += self._pool.allocate(missing)
        if draft:
            mirror.token_ids.append(draft[-1])
        else:
            mirror.follow(choice.sequence.token_ids)
        return True

    def _run_round(self, choices: list[ChoiceState]) -> dict[ChoiceState, Guess]:
        """Runs one step. A mirror that is far behind catches up by a chunk, and draws nothing."""
        rows = []
        draws: dict[ChoiceState, Draw] = {}
        budget = self._config.max_num_batched_tokens
        for choice in sorted(choices, key=lambda choice: self._mirrors[choice].num_pending):
            mirror = self._mirrors[choice]
            start = mirror.num_computed
            if not (token_ids := mirror.token_ids[start : start + budget]):
                break
            budget -= len(token_ids)
            mirror.num_computed += len(token_ids)
            if caught_up := not mirror.num_pending:
                draws[choice] = choice.draw_after(mirror.token_ids, row=len(draws))
            rows.append(BatchRow(token_ids, start, mirror.block_ids, int(caught_up)))
        rows.sort(key=lambda row: len(row.token_ids) > 1)  # moves only a row that has no logits
        return draw_guesses(self._sampler, self._session.run(rows), draws)
