"""The engine of an encoder: whole texts in from any thread, a row for each out from its own."""

from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hloserve.common.errors import HloserveError, too_long
from hloserve.hlo_tools.step_sizes import CPU_STEP
from hloserve.runtime.engine.runner import Runner
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.requests.outputs import EngineStats

if TYPE_CHECKING:
    from hloserve.runtime.execution.encoder_session import EncoderSession


@dataclass(eq=False)
class _Call:
    rows: Sequence[BatchRow]
    results: np.ndarray
    num_taken: int = 0
    future: Future[np.ndarray] = field(default_factory=Future)

    def end(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # its caller has left
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.results)


class Encoder(Runner):
    """Calls take turns, a text at a time, so that a query never waits for a whole corpus."""

    def __init__(self, session: EncoderSession) -> None:
        super().__init__(session.config)
        self._session = session
        # On the CPU, a larger step is no faster, and others would wait for it.
        is_default = (
            session.options.platform == "cpu" and not session.options.max_num_batched_tokens
        )
        most = self.config.max_num_batched_tokens
        self._step_tokens = min(CPU_STEP["T"], most) if is_default else most
        self._step_rows = min(self.config.max_num_seqs, self.config.max_num_logits)
        self._calls: deque[_Call] = deque()  # those with texts that no step has taken
        self._running: list[tuple[_Call, int]] = []
        self._counts: Counter[str] = Counter()
        self._start()

    def submit(self, texts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Future[np.ndarray]:
        """Takes each text's token ids, and type ids if any. Cancelling the result ends the work."""
        rows = [BatchRow(ids, 0, (), 1, token_type_ids=types) for ids, types in texts]
        for length in (len(row.token_ids) for row in rows):
            if not length:
                raise HloserveError("a text has no tokens; give some text")
            if length > self.config.max_model_len:
                raise too_long(f"a text has {length:,} tokens", self.config.max_model_len)
        call = _Call(rows, np.empty((len(rows), self.config.embedding_size), np.float32))
        with self._lock:
            self._check_running()
            if rows:
                self._calls.append(call)
            else:
                call.end()
            self._wake()
        return call.future

    def stats(self) -> EngineStats:
        with self._lock:
            waiting = sum(len(call.rows) - call.num_taken for call in self._calls)
            return EngineStats(len(self._running), waiting, 0, 0, 0, 0, **self._counts)

    def _loop(self) -> None:
        while self._plan():
            if self._running:
                self._step()

    def _wake(self) -> None:
        self._lock.notify()

    def _abandon(self) -> None:
        for call in (*self._calls, *(call for call, _ in self._running)):
            call.end(RuntimeError("the engine has stopped"))

    def _plan(self) -> bool:
        """Chooses the next step's texts, or returns false once the engine is closed."""
        with self._lock:
            self._running, tokens = [], 0
            self._lock.wait_for(lambda: self._calls or self._stopped)
            while self._calls and len(self._running) < self._step_rows:
                call = self._calls[0]
                if call.future.cancelled():
                    self._calls.popleft()
                    continue
                length = len(call.rows[call.num_taken].token_ids)
                if tokens and tokens + length > self._step_tokens:
                    break
                self._running.append((call, call.num_taken))
                tokens, call.num_taken = tokens + length, call.num_taken + 1
                self._calls.popleft()
                if call.num_taken < len(call.rows):
                    self._calls.append(call)
            self._counts.update(steps=int(tokens > 0), prompt_tokens=tokens, computed_tokens=tokens)
            return not self._stopped

    def _step(self) -> None:
        results = self._session.run([call.rows[index] for call, index in self._running])
        for (call, index), result in zip(self._running, results, strict=True):
            call.results[index] = result
            if index == len(call.rows) - 1:
                is_finite = np.isfinite(call.results).all()
                call.end(None if is_finite else RuntimeError("the model's result is not finite"))
