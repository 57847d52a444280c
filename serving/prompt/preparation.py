"""The work on a request before the engine has it, which stops when its caller leaves."""

from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any


class NewGrammar(Exception):
    """The work has met a grammar that is not compiled yet, on a thread that must not wait."""


class HasImages(Exception):
    """Likewise for images, whose time and memory a body's size does not show."""


class Preparation:
    """One request's. Its work runs on one thread at a time, and any thread may abandon it."""

    def __init__(self, may_be_slow: bool = True) -> None:
        self.may_be_slow = may_be_slow  # as compiling a grammar and reading images are
        self.reads_paths = False  # of images; never for a server's client
        self._wanted: Future[None] = Future()
        self._shared: dict[Hashable, Any] = {}

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What the request's prompts share."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def abandon(self) -> None:
        self._wanted.cancel()

    def check_wanted(self) -> None:
        if self._wanted.cancelled():
            raise CancelledError

    def on_abandon(self, stop: Callable[[], object]) -> None:
        """Calls `stop` when the request is abandoned, or now if it already is."""
        self._wanted.add_done_callback(lambda _: stop())


class Lanes:
    """Threads for preparation. Each slow kind of work queues apart, and so delays no other."""

    def __init__(self) -> None:
        self._quick, self._large = ThreadPoolExecutor(32), ThreadPoolExecutor(2)
        self._compiling, self._images = ThreadPoolExecutor(2), ThreadPoolExecutor(4)

    async def run[T](self, work: Callable[[Preparation], T], is_large: bool = False) -> T:
        """Cancelling this abandons the work. On a slower lane, `work` starts over."""
        import asyncio  # a blocking caller need not wait for this import

        preparation = Preparation(may_be_slow=False)
        lane = self._large if is_large else self._quick
        try:
            try:
                return await asyncio.wrap_future(lane.submit(work, preparation))
            except NewGrammar:
                lane = self._compiling
            except HasImages:
                lane = self._images
            preparation.may_be_slow = True
            return await asyncio.wrap_future(lane.submit(work, preparation))
        except asyncio.CancelledError:
            preparation.abandon()
            raise
