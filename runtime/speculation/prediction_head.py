"""Drafts with the bundle's multi-token prediction head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.decoding.work import Work
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from hloserve.runtime.sampling.device_sampler import default_sampler
from hloserve.runtime.speculation.draft_model import MAX_BLOCKS
from hloserve.runtime.speculation.proposer import Drafts, Guess, draw_guesses

MAX_CHOICES = 4  # that it follows at once; more make a step too dear for drafts to pay
PROMPT_TOKENS = 256  # that it reads, from the end; each hidden state already knows the rest
MAX_UNREAD = 64  # hidden states that may wait, so that no draft is late


@dataclass(slots=True)
class _Mirror:
    """The head's own sequence. Its item i joins hidden state `first + i` with the next token."""

    first: int
    block_ids: range
    num_read: int = 0
    unread: list[np.ndarray] = field(default_factory=list)
    last: np.ndarray | None = None  # the head's own hidden state, after its latest guess

    @property
    def end(self) -> int:
        return self.first + self.num_read + len(self.unread)


class HeadDraft:
    def __init__(self, target: Session) -> None:
        has_kernels = target.platform == "cpu" and target.flops_per_token
        options = SessionOptions(
            num_blocks=MAX_BLOCKS,
            max_num_seqs=MAX_CHOICES,
            max_num_batched_tokens=PROMPT_TOKENS + MAX_UNREAD,
            platform=target.platform,
            quantization="int8" if has_kernels else None,
            threads=target.options.threads,
        )
        self._target, self._session = target, Session(target.bundle, options, draft=True)
        self._sampler = default_sampler(self._session)
        self.round_cost = self._session.weight_bytes / target.weight_bytes
        config, share = self._session.config, MAX_BLOCKS // MAX_CHOICES
        self._longest = min(share * config.block_size, config.max_model_len)
        self._free = [range(start, start + share) for start in range(0, MAX_BLOCKS, share)]
        self._mirrors: dict[ChoiceState, _Mirror] = {}

    def follow(self, works: Sequence[Work]) -> None:
        """Takes the hidden states of the model's last step, whose tokens are final."""
        hidden, row = np.asarray(self._target.hidden), 0
        for work in works:
            choice, chunk = work.choice, work.chunk
            end, offset = chunk.end + work.num_accepted, row - chunk.start
            start = max(chunk.start, len(choice.sequence.token_ids) - PROMPT_TOKENS)
            row += chunk.num_tokens + len(work.draft)
            if (
                start < end
                and not choice.finish_reason
                and (mirror := self._mirror(choice, start, end))
            ):
                mirror.unread += list(hidden[offset + start : offset + end].copy())
                if len(mirror.unread) > MAX_UNREAD:
                    self._session.run([self._read(choice, len(mirror.unread) - 1)])

    def guess(self, drafts: Drafts) -> Mapping[ChoiceState, Guess]:
        rows = {}
        for choice, draft in drafts.items():
            mirror, token_ids = self._mirrors.get(choice), choice.sequence.token_ids
            if mirror is None or mirror.end != len(token_ids) - 1:
                continue
            if not draft and mirror.unread:
                rows[choice] = replace(self._read(choice, len(mirror.unread)), num_logits=1)
            elif draft and (start := mirror.num_read + len(draft) - 1) < self._longest:
                rows[choice] = BatchRow(
                    draft[-1:], start, mirror.block_ids, 1, input_embeds=mirror.last
                )
        if not rows:
            return {}
        rows = dict(sorted(rows.items(), key=lambda item: len(item[1].token_ids) > 1))
        logits, end, draws = self._session.run(list(rows.values())), 0, {}
        for number, (choice, row) in enumerate(rows.items()):
            end += len(row.token_ids)
            self._mirrors[choice].last = np.asarray(self._session.hidden)[end - 1 : end].copy()
            token_ids = choice.sequence.token_ids[:]
            token_ids.extend(drafts[choice])
            draws[choice] = choice.draw_after(token_ids, row=number)
        return draw_guesses(self._sampler, logits, draws)

    def forget(self, choice: ChoiceState) -> None:
        if mirror := self._mirrors.pop(choice, None):
            self._free.append(mirror.block_ids)

    def close(self) -> None:
        self._session.close()

    def _mirror(self, choice: ChoiceState, start: int, end: int) -> _Mirror | None:
        """One that ends at `start`. It begins afresh after a gap, and when it is full."""
        mirror = self._mirrors.get(choice)
        if mirror and (mirror.end != start or end - mirror.first > self._longest):
            self.forget(choice)
        if choice not in self._mirrors and self._free:
            self._mirrors[choice] = _Mirror(start, self._free.pop())
        return self._mirrors.get(choice)

    def _read(self, choice: ChoiceState, count: int) -> BatchRow:
        mirror = self._mirrors[choice]
        start, embeds = mirror.num_read, np.stack(mirror.unread[:count])
        mirror.num_read, mirror.unread = start + count, mirror.unread[count:]
        token_ids = choice.sequence.token_ids[mirror.first + start + 1 :][:count]
        return BatchRow(token_ids, start, mirror.block_ids, 0, input_embeds=embeds)
