"""The output of a batch job, which only ever holds whole lines, and which a second run completes.

Each result has a `request_hash`, `JOB-LINE`: the job's hash and the checksum of its input line. So
the output alone tells what is finished, and whether it is this job's.
"""

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from hloserve.cli.batch.lines import Line
from hloserve.common.errors import HloserveError
from hloserve.common.locks import locked

_START = b'{"line": '  # of every result
_CHECKSUM_BYTES = 16
_MAX_LINE_NUMBER = 1 << 36
_MAX_RESULT_BYTES = 1 << 30


class Output(ExitStack):
    """Standard output if `path` is None. Nothing in a file changes until `begin`."""

    def __init__(self, path: Path | None, job_hash: str) -> None:
        super().__init__()
        self._path, self._job_hash = path, job_hash
        self._file: IO[bytes] = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        self._is_file = False  # rather than a pipe or a device
        self._kept_bytes = self._kept_end = 0  # they differ if lines to redo lie between the kept
        self.num_kept = 0

    def open(self) -> None:
        if self._path is not None:
            with self._explained():
                self._is_file = self._path.is_file() or not self._path.exists()
                if self._is_file:
                    self.enter_context(locked(self._path, wait=False))
                self._file = self.enter_context(self._path.open("ab", buffering=0))

    def unfinished(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no result yet. Raises unless every result is one of theirs."""
        if not self._is_file:
            return lines
        # What grows with the job waits on disk, and the input is read once, as a pipe must be.
        with self._explained(), tempfile.TemporaryFile() as checksums:
            last = 0
            for end, text, number, checksum in self._results():
                os.pwrite(checksums.fileno(), checksum.encode(), number * _CHECKSUM_BYTES)
                self.num_kept, last = self.num_kept + 1, max(last, number)
                self._kept_bytes, self._kept_end = self._kept_bytes + len(text), end
            skipped = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
            line = Line(0, "")
            for number in range(1, last + 1):
                if line.number < number and not (line := next(lines, Line(0, ""))).number:
                    raise self._refusal(f"it answers line {last:,}, and the input is shorter")
                stored = os.pread(checksums.fileno(), _CHECKSUM_BYTES, number * _CHECKSUM_BYTES)
                if not any(stored):
                    if line.number == number:
                        print(json.dumps(line), file=skipped)
                elif (line.number, line.checksum) != (number, stored.decode()):
                    raise self._refusal(f"its result for line {number:,} answers another input")
            skipped.seek(0)
        return itertools.chain((Line(*json.loads(text)) for text in skipped), lines)

    def begin(self) -> None:
        """Drops all but the results that `unfinished` found."""
        if not self._is_file:
            return
        assert self._path is not None
        path = self._path.resolve()
        copy = path.with_name(f".{path.name}.hloserve-new")
        with self._explained():
            copy.unlink(missing_ok=True)  # of a run that was killed here
            if self._kept_bytes == self._kept_end:
                self._file.truncate(self._kept_end)
                return
            try:
                self.enter_context(locked(copy, wait=False))
                shutil.copymode(path, copy)
                self._file = self.enter_context(copy.open("ab", buffering=0))
                for _, text, _, _ in self._results():
                    self._append(text)
                os.fsync(self._file.fileno())
                copy.replace(path)
            finally:
                copy.unlink(missing_ok=True)

    def write(self, line: Line, fields: Mapping[str, Any]) -> None:
        record = {
            "line": line.number,
            **fields,
            "request_hash": f"{self._job_hash}-{line.checksum}",
        }
        with self._explained():
            self._append(json.dumps(record).encode() + b"\n")

    def _append(self, text: bytes) -> None:
        written = 0
        try:
            while written < len(text):
                written += self._file.write(text[written:]) or 0
        finally:
            if 0 < written < len(text):
                with suppress(OSError):  # a pipe takes nothing back
                    self._file.truncate(self._file.seek(-written, os.SEEK_CUR))

    def _results(self) -> Iterator[tuple[int, bytes, int, str]]:
        """For each finished result: its end, its text, and its input's number and checksum."""
        assert self._path is not None
        with self._path.open("rb") as file:
            for row, text in enumerate(iter(lambda: file.readline(_MAX_RESULT_BYTES), b""), 1):
                match _parse(text):
                    case {"line": int(number), "request_hash": str(both)} as result if (
                        0 < number < _MAX_LINE_NUMBER and re.fullmatch(r"\w+-[0-9a-f]{16}", both)
                    ):
                        job_hash, checksum = both.split("-")
                        if job_hash != self._job_hash:
                            raise self._refusal("it was written with another model or other flags")
                        if "error" not in result and text.endswith(b"\n"):
                            yield file.tell(), text, number, checksum
                    case None if _START.startswith(text.strip(b"\0\r\n ")[: len(_START)]):
                        pass  # cut short by a kill, or left as zeros by a power cut
                    case _:
                        raise self._refusal(f"its line {row:,} is no result with a request_hash")

    def _refusal(self, reason: str) -> HloserveError:
        return HloserveError(
            f"--output {self._path} is not this job's: {reason}; choose another file, or replace "
            "it with --overwrite"
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the launcher ends quietly
            raise
        except BlockingIOError:
            raise HloserveError(
                f"another job is writing --output {self._path}; wait for it, or choose another file"
            ) from None
        except OSError as error:
            name = f"--output {self._path}" if self._path else "the results"
            way_out = "; once that is mended, the same command goes on from here"
            raise HloserveError(
                f"cannot write {name}: {error.strerror}{way_out if self._is_file else ''}"
            ) from None


def _parse(text: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
