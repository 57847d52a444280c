"""Says where each token of a completion starts in the text that is returned."""

from collections import deque
from collections.abc import Iterable

from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice, Logprob
from hloserve.serving.text.detokenizer import Detokenizer


class ReplyOffsets:
    """Follows one choice. `start` is the length of the echo before it."""

    def __init__(self, job: Job, start: int) -> None:
        self._detokenizer = Detokenizer(job.tokenizer, job.hidden_ids, job.request.prompt_token_ids)
        self._start = start
        self._num_sent = 0  # characters
        self._held: deque[tuple[Logprob, int]] = deque()

    def place(self, piece: Choice) -> list[tuple[Logprob, int]]:
        """Holds a token back while a stop string may still cut the text before it.

        A token that is hidden has no width, and one that is cut off starts at the text's end.
        """
        self._held += ((e, self._detokenizer.locate(e.token_id)) for e in piece.logprobs or ())
        self._num_sent += len(piece.text)
        placed = []
        while self._held and (piece.finish_reason or self._held[0][1] <= self._num_sent):
            entry, offset = self._held.popleft()
            placed.append((entry, self._start + min(offset, self._num_sent)))
        return placed


def prompt_offsets(job: Job, prompt: object) -> Iterable[int]:
    """A prompt that came as text is echoed as it came, which its tokens may not spell."""
    token_ids = job.request.prompt_token_ids
    if isinstance(prompt, str):
        return job.tokenizer.token_starts(prompt, len(token_ids))
    return map(Detokenizer(job.tokenizer).locate, token_ids)
