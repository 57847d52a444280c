"""Drafts with a 4-bit copy of the model's own weights."""

import logging
import threading
import time
from array import array
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import replace

from hloserve.common import machine
from hloserve.runtime.decoding.state import ChoiceState
from hloserve.runtime.decoding.work import row_of
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import COPY_ROWS, Session
from hloserve.runtime.sampling.sampler import HostSampler
from hloserve.runtime.speculation.proposer import Drafts, Guess, draw_guesses

# Below this, a copy's step is mostly XLA and Python, and is often wrong.
MIN_WEIGHT_BYTES = 400 << 20
# Making the copy takes about as long as this many steps, so a short run never begins to.
STEPS_TO_MAKE = 200
IDLE_S, TURN_S = 0.5, 0.15

logger = logging.getLogger(__name__)


def copy_would_pay(session: Session) -> bool:
    """Whether to add a copy that nobody asked for. It must leave room for the whole pool."""
    if session.copy_obstacle or session.weight_bytes < MIN_WEIGHT_BYTES:
        return False
    if 2 * session.copy_bytes < machine.available_memory_bytes() - session.config.pool_bytes:
        return True
    logger.info(
        "Not drafting from a 4-bit copy, as its %s would leave too little memory", _size(session)
    )
    return False


class SelfDraft:
    """The copy reads the model's KV, so needs no prefill. The checking step overwrites its own."""

    def __init__(self, session: Session, in_background: bool) -> None:
        self._session, self._sampler = session, HostSampler()
        self._changed = threading.Condition()
        self._is_idle, self._has_prompts, self._is_closed = True, False, False
        self._num_light_steps, self._turn_ends_s = 0, 0.0
        self._loader = threading.Thread(target=self._load, name="hloserve-copy", daemon=True)
        if in_background:
            self._loader.start()
        else:
            session.load_copy()
            self._announce()

    @property
    def round_cost(self) -> float | None:
        size_bytes = self._session.loaded_copy_bytes
        return None if size_bytes is None else size_bytes / self._session.weight_bytes

    def guess(self, drafts: Drafts) -> Mapping[ChoiceState, Guess]:
        rows: list[BatchRow] = []
        draws = {}
        for choice in list(drafts)[: min(COPY_ROWS, self._session.config.max_num_seqs)]:
            sequence = choice.sequence
            token_ids = sequence.token_ids + array("i", drafts[choice])
            draws[choice] = choice.draw_after(token_ids, row=len(rows))
            row = row_of(choice, token_ids[-1:], len(token_ids) - 1, 1)
            if row.state_writes:  # the copy keeps its state in the first draft's slot
                slot = row.state_writes[len(sequence.token_ids) + 1]
                read = slot if drafts[choice] else row.state_read
                row = replace(row, state_read=read, state_writes={len(token_ids): slot})
            rows.append(row)
        return draw_guesses(self._sampler, self._session.run(rows, on_copy=True), draws)

    def note_load(self, num_decodes: int, has_prompts: bool) -> None:
        """Hears of each step that is planned, and of none when the engine has nothing to do."""
        if self._loader.is_alive():
            with self._changed:
                self._is_idle, self._has_prompts = not (num_decodes or has_prompts), has_prompts
                self._num_light_steps += 0 < num_decodes <= 2
                self._changed.notify()

    def forget(self, choice: ChoiceState) -> None:
        """It keeps nothing."""

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self.wait()

    def wait(self) -> None:
        if self._loader.is_alive():
            self._loader.join()

    def _load(self) -> None:
        try:
            self._wait_for_turn(0, IDLE_S)
            self._session.load_copy(self._pause, lambda: self._wait_for_turn(STEPS_TO_MAKE, IDLE_S))
            self._announce()
        except CancelledError:
            pass
        except Exception as error:  # the model serves as well without it
            logger.warning("Not drafting from a 4-bit copy: %s", error)

    def _announce(self) -> None:
        logger.info(
            "Drafting from a 4-bit copy, which takes %s and changes no output; "
            "--speculative=ngram does without it",
            _size(self._session),
        )

    def _pause(self) -> None:
        """Packing takes all the kernels' threads, so it takes turns with steps, and prompts win."""
        if self._is_closed or self._has_prompts or time.monotonic() > self._turn_ends_s:
            self._wait_for_turn(STEPS_TO_MAKE, idle_s=0)

    def _wait_for_turn(self, steps: int, idle_s: float) -> None:
        """Returns once the engine is idle, or has decoded enough that a copy would have helped."""
        with self._changed:
            while not self._is_closed and self._changed.wait(idle_s if self._is_idle else None):
                if self._num_light_steps > steps and not self._has_prompts:
                    break
        if self._is_closed:
            raise CancelledError
        self._turn_ends_s = time.monotonic() + TURN_S


def _size(session: Session) -> str:
    return f"{(session.loaded_copy_bytes or session.copy_bytes) / 1e9:.2f} GB"
