"""What one step computes, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BatchRow:
    """One sequence's part of a step. A batch is a list of these, with the decodes first."""

    token_ids: Sequence[int]
    start_position: int  # how many of the sequence's tokens already have their KV
    block_ids: Sequence[int]  # covers at least start_position + len(token_ids) tokens
    num_logits: int  # logits are wanted for this many of the last tokens
