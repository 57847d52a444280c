"""What one step may compute, and how the prompts in it share that."""

import math
from dataclasses import dataclass

from hloserve.runtime.scheduling.sequence import Chunk, TokenSequence

SHORT_STEP_TOKENS = 128  # about the fewest at which reading the weights is a small part of a step
DOUBLE_COST_DEPTH = 4096  # attention makes a token dearer with depth, by up to a factor of two


@dataclass(frozen=True)
class StepLimits:
    block_size: int
    max_tokens: int
    max_rows: int
    max_logits: int

    @property
    def short_tokens(self) -> int:
        """The prompt tokens of a step that someone else is waiting for."""
        return max(SHORT_STEP_TOKENS, self.max_tokens // 4)


class Budget:
    """The chunks of a step so far, and what they leave."""

    def __init__(self, limits: StepLimits) -> None:
        self.tokens, self.logits = limits.max_tokens, limits.max_logits
        self.work = limits.max_tokens  # for prompts, in tokens at the start of one
        self.chunks: dict[TokenSequence, Chunk] = {}

    @property
    def is_spent(self) -> bool:
        return min(self.tokens, self.logits, self.work) <= 0

    def take_decode(self, sequence: TokenSequence) -> None:
        if self.tokens and self.logits:
            self.chunks[sequence] = Chunk(sequence, sequence.num_computed, 1, 1)
            self.tokens, self.logits = self.tokens - 1, self.logits - 1

    def take_prompt(self, sequence: TokenSequence, share: float, reach: int) -> None:
        """Gives the sequence that share of what is left, on top of any chunk that it has."""
        start, old = sequence.num_computed, self.chunks.get(sequence)
        done = old.end if old else start
        cost = min(1 + start / DOUBLE_COST_DEPTH, 2)
        tokens = math.ceil(share * min(self.tokens, max(self.work, 0) / cost))
        logits = math.ceil(share * self.logits)
        end = min(sequence.length, reach, done + tokens, max(done, sequence.next_logit) + logits)
        tile = next(iter(sequence.mutual_tiles()), None)
        is_mutual = tile is not None and tile.start <= start
        if tile and is_mutual:  # all or nothing, whatever its share
            end = tile.end if tile.end <= reach and self.work > 0 else done
            if end - done > self.tokens:
                end, self.work = done, 0  # newer prompts must not keep the step full for ever
        elif tile:
            end = min(end, tile.start)
        if end > done:
            num_logits = max(0, end - max(start, sequence.next_logit))
            self.chunks[sequence] = Chunk(sequence, start, end - start, num_logits, 0, is_mutual)
            self.tokens -= end - done
            self.logits -= num_logits - (old.num_logits if old else 0)
            self.work -= round((end - done) * cost)
