"""Wakes an event loop once a step, however many streams the step has fed."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Wakeups:
    """Each `call_soon_threadsafe` hands the GIL to the loop, which delays the next step."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[AbstractEventLoop, list[Callable[[], None]]] = {}

    def post(self, loop: AbstractEventLoop, call: Callable[[], None]) -> None:
        with self._lock:
            calls = self._pending.setdefault(loop, [])
            calls.append(call)
            if len(calls) > 1:
                return
        try:
            loop.call_soon_threadsafe(self._run, loop)
        except RuntimeError:  # the loop has closed, so nobody is waiting
            del self._pending[loop]

    def _run(self, loop: AbstractEventLoop) -> None:
        with self._lock:
            calls = self._pending.pop(loop)
        for call in calls:
            call()
