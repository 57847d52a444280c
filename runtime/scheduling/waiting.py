"""The sequences that have not started, or were preempted."""

from collections import OrderedDict
from collections.abc import Iterator

from hloserve.runtime.scheduling.sequence import TokenSequence


class WaitingQueue:
    """In order of priority, and then of arrival."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[TokenSequence, None]] = {}

    def __iter__(self) -> Iterator[TokenSequence]:
        for priority in sorted(self._by_priority):
            yield from self._by_priority[priority]

    def __contains__(self, sequence: TokenSequence) -> bool:
        return sequence in self._by_priority.get(sequence.priority, ())

    def add(self, sequence: TokenSequence, first: bool) -> None:
        """With `first`, it goes ahead of the others of its priority."""
        line = self._by_priority.setdefault(sequence.priority, OrderedDict())
        line[sequence] = None
        line.move_to_end(sequence, last=not first)

    def remove(self, sequence: TokenSequence) -> None:
        line = self._by_priority[sequence.priority]
        del line[sequence]
        if not line:
            del self._by_priority[sequence.priority]
