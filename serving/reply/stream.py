"""Carries replies from the engine's thread to a caller, who may block or await."""

import functools
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from hloserve.runtime.requests.outputs import Output, join_outputs
from hloserve.serving.reply.reader import Job, ReplyReader
from hloserve.serving.reply.results import Choice, Result
from hloserve.serving.reply.wakeups import Wakeups

if TYPE_CHECKING:
    from hloserve.runtime.engine.engine import Engine

Observer = Callable[[int, Output], None]  # gets a prompt's index, on the engine's thread

# So that a backlog is decoded in short turns, and stays compact till then.
_LOGPROBS_PER_READ = 2**12


class Stream:
    """Replies in the making. Iterate once, with `for` or `async for`; leaving early aborts them.

    It yields pieces of choices, or with `whole` each choice once, when it ends. A reader who falls
    behind gets longer pieces, and never holds up the engine.
    """

    def __init__(
        self,
        engine: "Engine",  # noqa: UP037 (`inspect.signature` would evaluate it)
        wakeups: Wakeups,
        jobs: Sequence[Job],
        whole: bool,
        observer: Observer | None,
    ) -> None:
        self.jobs = jobs
        self._wakeups = wakeups
        self._whole = whole
        self._observer = observer
        self._is_pausing = False
        self._unfinished = sum(job.request.params.n for job in jobs)
        self._readers: dict[tuple[int, int], ReplyReader] = {}
        self._partial: dict[tuple[int, int], list[Output]] = {}  # the engine thread's own
        self._inbox: deque[tuple[tuple[int, int], Output]] = deque()
        self._wakers: deque[Callable[[], object]] = deque()
        self._handles = engine.submit_all(
            [(job.request, functools.partial(self._receive, i)) for i, job in enumerate(jobs)]
        )

    def abort(self) -> None:
        """Ends the unfinished choices, from any thread. Their `finish_reason` is "abort"."""
        if self._unfinished:
            for handle in self._handles:
                handle.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()

    def __iter__(self) -> Iterator[Choice]:
        with self:
            while self._unfinished:
                arrived = threading.Event()
                if self._must_wait(arrived.set):
                    arrived.wait()
                yield from self._read()

    def __aiter__(self) -> AsyncIterator[Choice]:
        return self.paced(lambda: 0)

    async def paced(self, pause_s: Callable[[], float]) -> AsyncIterator[Choice]:
        """Lets tokens gather for `pause_s()` after each delivery, unless a choice ends sooner."""
        import asyncio  # a blocking caller need not wait for this import

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        wake = functools.partial(self._wakeups.post, loop, arrived.set)
        with self:
            while self._unfinished:
                arrived.clear()
                if self._must_wait(wake):
                    await arrived.wait()
                # A whole reply can take a while to decode, and the loop has others to serve.
                for choice in await asyncio.to_thread(self._read) if self._whole else self._read():
                    yield choice
                if self._inbox:
                    await asyncio.sleep(0)
                if self._unfinished and (seconds := pause_s()):
                    arrived.clear()
                    self._is_pausing, timer = True, loop.call_later(seconds, arrived.set)
                    if self._must_wait(wake):
                        await arrived.wait()
                    self._is_pausing = False
                    timer.cancel()

    def results(self, choices: Iterable[Choice]) -> list[Result]:
        """Groups this stream's whole choices by prompt."""
        groups: list[list[Choice]] = [[] for _ in self.jobs]
        for choice in choices:
            groups[choice.prompt_index].append(choice)
        prompts = (job.request.prompt_token_ids for job in self.jobs)
        return list(map(Result.of, prompts, groups, strict=True))

    def _receive(self, prompt_index: int, output: Output) -> None:
        if self._observer:
            self._observer(prompt_index, output)
        key = prompt_index, output.index
        if self._whole:
            self._partial.setdefault(key, []).append(output)
            if output.finish_reason is None:
                return
            output = join_outputs(self._partial.pop(key))
        self._inbox.append((key, output))
        if output.finish_reason or not self._is_pausing:
            with suppress(IndexError):  # nobody is waiting
                self._wakers.pop()()

    def _must_wait(self, wake: Callable[[], object]) -> bool:
        # The waker goes in before the inbox is looked at, so no arrival falls between the two.
        self._wakers.clear()
        self._wakers.append(wake)
        return not self._inbox

    def _read(self) -> list[Choice]:
        arrivals: dict[tuple[int, int], list[Output]] = {}
        num_logprobs = 0
        for _ in range(len(self._inbox)):
            key, output = self._inbox.popleft()
            arrivals.setdefault(key, []).append(output)
            for entries in filter(None, (output.logprobs, output.prompt_logprobs)):
                num_logprobs += len(entries) * (1 + len(entries[0].top))
            if num_logprobs >= _LOGPROBS_PER_READ:
                break
        choices = []
        for key, outputs in arrivals.items():
            output = join_outputs(outputs) if len(outputs) > 1 else outputs[0]
            if output.error is not None:
                raise output.error
            if key not in self._readers:
                self._readers[key] = ReplyReader(self.jobs[key[0]], key[0])
            choices.append(self._readers[key].read(output))
            if output.finish_reason is not None:
                del self._readers[key]
                self._unfinished -= 1
        return choices
