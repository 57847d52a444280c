"""The engine: requests in from any thread, outputs out from its own."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from hloserve.common.errors import HloserveError
from hloserve.runtime.decoding.bad_words import BadWords
from hloserve.runtime.decoding.state import ChoiceGroup
from hloserve.runtime.engine.core import EngineCore
from hloserve.runtime.engine.drafting import make_drafting
from hloserve.runtime.engine.image_feed import checked_tiles
from hloserve.runtime.engine.options import EngineOptions
from hloserve.runtime.engine.overlap import OverlappedCore
from hloserve.runtime.engine.runner import Runner
from hloserve.runtime.requests.outputs import EngineStats, Output, join_outputs
from hloserve.runtime.requests.request import Request, check_request
from hloserve.runtime.sampling.device_sampler import DeviceSampler, default_sampler
from hloserve.runtime.sampling.sampler import Sampler
from hloserve.runtime.scheduling.prefix_cache import root_hash

if TYPE_CHECKING:
    from hloserve.runtime.execution.session import Session

OnOutput = Callable[[Output], None]


@dataclass(frozen=True)
class RequestHandle:
    abort: Callable[[], None]  # safe from any thread, and after the request has ended


class Engine(Runner):
    """Batches requests over a session, which it uses alone until `close` but does not own."""

    def __init__(
        self,
        session: "Session",  # noqa: UP037 (`inspect.signature` would evaluate it)
        options: EngineOptions | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        super().__init__(session.config)
        self.options = options or EngineOptions()
        self.options.check_role(self.config.role)
        adapters = enumerate(session.options.lora_modules, start=1)
        self._adapters = {None: (0, b"")} | {a.name: (index, a.digest) for index, a in adapters}
        self._session, self._kv_cache = session, session.kv_cache
        self._pool_tokens = self.config.pool_tokens
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._num_submitted = 0  # choices
        sampler = sampler or default_sampler(session)
        self._drafting = make_drafting(session, self.options, isinstance(sampler, DeviceSampler))
        core = EngineCore
        if isinstance(sampler, DeviceSampler) and not self._drafting:  # drafts need every token
            session.compile_feeding()
            core = OverlappedCore
        try:
            self._core = core(session, self.options, sampler, self._drafting, self._inbox.put)
        except BaseException:
            if self._drafting:  # which may have a session, or a thread
                self._drafting.close()
            raise
        self._start()

    def check(self, request: Request) -> None:
        """Raises `HloserveError` if `submit` would."""
        check_request(request, self.config.vocab_size, self.config.max_model_len, self._pool_tokens)
        checked_tiles(request, self._session)
        if not isinstance(request.lora, str | None) or request.lora not in self._adapters:
            known = ", ".join(filter(None, self._adapters)) or "none"
            raise HloserveError(f"lora is {request.lora!r:.80}, but lora_modules has {known}")

    def submit(self, request: Request, on_output: OnOutput) -> RequestHandle:
        """Queues a request. `on_output` runs on the engine's thread, so it must be quick.

        Whatever happens, each choice gets exactly one output that has a `finish_reason`.
        """
        return self.submit_all([(request, on_output)])[0]

    def submit_all(self, submissions: Iterable[tuple[Request, OnOutput]]) -> list[RequestHandle]:
        """Queues all of the requests between the same two steps, or none of them."""
        caller, groups = object(), []
        indexed: dict[int, tuple[object, BadWords]] = {}  # by the list's id, as prompts share one
        for request, on_output in submissions:
            self.check(request)
            if id(words := request.bad_word_ids) not in indexed:
                indexed[id(words)] = words, BadWords(words)
            groups.append(self._make_group(request, on_output, indexed[id(words)][1], caller))

        def add() -> None:
            for group in groups:
                self._core.add(group)

        with self._lock:
            self._check_running()
            self._num_submitted += sum(len(group.choices) for group in groups)
            self._inbox.put(add)
        aborts = (partial(self._core.end, group, "abort") for group in groups)
        return [RequestHandle(partial(self._inbox.put, abort)) for abort in aborts]

    def generate(self, requests: Sequence[Request]) -> list[list[Output]]:
        """Waits for the whole output of each choice of each request."""
        parts: list[list[list[Output]]] = [[[] for _ in range(r.params.n)] for r in requests]
        finished = threading.Semaphore(0)

        def collect(choices: list[list[Output]], output: Output) -> None:
            choices[output.index].append(output)
            if output.finish_reason:
                finished.release()

        handles = self.submit_all(zip(requests, (partial(collect, p) for p in parts), strict=True))
        try:
            for _ in range(sum(map(len, parts))):
                finished.acquire()
        except BaseException:
            for handle in handles:
                handle.abort()
            raise
        return [[join_outputs(outputs) for outputs in choices] for choices in parts]

    def wait_for_drafts(self) -> None:
        """Returns once drafting has all that it will get. The engine must be idle for that."""
        if self._drafting:
            self._drafting.wait()

    def stats(self) -> EngineStats:
        core, transfers = self._core, self._kv_cache.stats()
        unfinished = -core.num_finished + self._num_submitted  # read in this order, never negative
        running = min(len(core.scheduler.running), unfinished)
        return EngineStats(
            running=running,
            waiting=unfinished - running,
            used_blocks=sum(pool.num_blocks - pool.num_free for pool in core.pools),
            num_blocks=sum(pool.num_blocks for pool in core.pools),
            live_leases=transfers.live_leases,
            transfers_in_flight=transfers.in_flight,
            kv_sent_bytes=transfers.sent_bytes,
            kv_received_bytes=transfers.received_bytes,
            **dict(core.counts),
        )

    def _make_group(
        self, request: Request, on_output: OnOutput, bad_words: BadWords, caller: object
    ) -> ChoiceGroup:
        params = request.params
        room = min(self.config.max_model_len, self._pool_tokens) - len(request.prompt_token_ids)
        default = max(self.config.max_tokens or room, params.min_tokens)
        max_tokens = min(default if params.max_tokens is None else params.max_tokens, room)
        # With caching off, a root of its own still lets a request's choices share their prompt.
        caching = self.options.enable_prefix_caching
        adapter = self._adapters[request.lora]
        root = root_hash(request.cache_salt, adapter[1]) if caching else os.urandom(32)
        # A checkpoint may name an EOS id that its model cannot make.
        eos = [i for i in request.eos_token_ids if i in range(self.config.vocab_size)]
        return ChoiceGroup(
            replace(request, eos_token_ids=eos, tiles=checked_tiles(request, self._session)),
            on_output,
            max_tokens,
            root,
            bad_words,
            caller,
            adapter,
        )

    def _loop(self) -> None:
        while not self._stopped:
            self._read_inbox()
            if not self._stopped and not self._core.step():
                self._inbox.get()()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _abandon(self) -> None:
        error = RuntimeError(f"the engine died: {self.failure!r}") if self.failure else None
        try:
            self._read_inbox()
        finally:
            self._core.abandon("error" if error else "abort", error)
            self._core.images.close()
            self._core.mover.close()
            if self._drafting:
                self._drafting.close()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
