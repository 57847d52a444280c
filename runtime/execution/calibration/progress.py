"""Tells how far a calibration is, and how long it will still take."""

import logging
import math
import sys
import time
from typing import Self

LOG_EVERY_S = 30

logger = logging.getLogger(__name__)


class Progress:
    """A terminal gets one line that changes, and a log gets one now and then."""

    def __init__(self, total: float) -> None:
        """Work is in any unit that takes about the same time throughout."""
        from rich.console import Console  # which a start that does not calibrate need not load
        from rich.live import Live

        self._total, self.done, self._untimed = total, 0.0, 0.0
        self._started_s = time.monotonic()
        self._next_log_s = self._started_s + LOG_EVERY_S / 6
        console = Console(stderr=True, quiet=not sys.stderr.isatty())
        self._live = Live(
            console=console, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def restart_clock(self) -> None:
        self._started_s, self._untimed = time.monotonic(), self.done

    def skip(self, work: float) -> None:
        """Counts what an earlier run did."""
        self.done, self._untimed = self.done + work, self._untimed + work

    def advance(self, work: float) -> None:
        self.done, now_s = self.done + work, time.monotonic()
        rate = (now_s - self._started_s) / max(self.done - self._untimed, 1)
        minutes = max(1, math.ceil((self._total - self.done) * rate / 60))
        line = (
            f"Calibrating int4: {min(self.done / self._total, 1):.0%}, about {minutes} min left. "
            "--calibration=none skips it, for a less accurate model"
        )
        self._live.update(line)
        if self._live.console.quiet and now_s >= self._next_log_s:
            self._next_log_s = now_s + LOG_EVERY_S
            logger.info("%s", line)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
