"""What every kind of engine has: one thread that runs the steps, until it is closed or dies."""

import atexit
import logging
import threading
from abc import ABC, abstractmethod
from typing import Self

from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.runtime.requests.outputs import EngineStats

logger = logging.getLogger(__name__)


class Runner(ABC):
    def __init__(self, config: SessionConfig) -> None:
        self.config = config
        self.failure: BaseException | None = None  # what killed the loop
        self._lock = threading.Condition()  # no work is taken in once `_stopped` is set
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="hloserve-engine", daemon=True)

    @abstractmethod
    def stats(self) -> EngineStats: ...

    def close(self) -> None:
        """Ends what is unfinished, and waits for the step and the copies under way."""
        with self._lock:
            self._stopped = True
            self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _loop(self) -> None:
        """Runs steps until `_stopped` is set."""

    @abstractmethod
    def _wake(self) -> None:
        """Makes an idle loop look at `_stopped`. The caller has the lock."""

    @abstractmethod
    def _abandon(self) -> None:
        """Ends all unfinished work, once the loop has ended."""

    def _start(self) -> None:
        self._thread.start()
        atexit.register(self.close)  # the interpreter must not exit in the middle of a step

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeError("the engine has stopped") from self.failure

    def _run(self) -> None:
        try:
            self._loop()
        except BaseException as failure:
            logger.exception("The engine has died")
            self.failure = failure
        with self._lock:
            self._stopped = True
        self._abandon()
