"""The sequences that have not started, or were preempted."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice

from hloserve.runtime.scheduling.sequence import TokenSequence

_Line = OrderedDict[TokenSequence, None]


class WaitingQueue:
    """A line for each priority and caller, each in order of arrival."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[object, _Line]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_priority)

    def __contains__(self, sequence: TokenSequence) -> bool:
        lines = self._by_priority.get(sequence.priority)
        return lines is not None and sequence in lines.get(sequence.caller, ())

    def in_turn(self, rows_held: Counter[object], num_callers: int) -> Iterator[TokenSequence]:
        """By priority, then whose caller would hold the fewest rows, of the earliest callers."""
        for priority in sorted(self._by_priority):
            lines = islice(self._by_priority[priority].items(), num_callers)
            numbered = (enumerate(line, rows_held[caller]) for caller, line in lines)
            for _, sequence in heapq.merge(*numbered, key=lambda item: item[0]):
                yield sequence

    def add(self, sequence: TokenSequence, first: bool) -> None:
        """With `first`, it goes ahead of the others of its priority."""
        lines = self._by_priority.setdefault(sequence.priority, OrderedDict())
        lines.setdefault(sequence.caller, OrderedDict())[sequence] = None
        if first:
            lines.move_to_end(sequence.caller, last=False)
            lines[sequence.caller].move_to_end(sequence, last=False)

    def remove(self, sequence: TokenSequence) -> None:
        lines = self._by_priority[sequence.priority]
        del lines[sequence.caller][sequence]
        if not lines[sequence.caller]:
            del lines[sequence.caller]
        if not lines:
            del self._by_priority[sequence.priority]
