"""What one step computes, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hloserve.hlo_tools.contract import CacheKind, Role
from hloserve.runtime.requests.tiles import Tile

TABLE_ROLES = {CacheKind.PAGED: Role.BLOCK_TABLES, CacheKind.WINDOWED: Role.WINDOW_BLOCK_TABLES}


@dataclass(frozen=True, slots=True)
class BatchRow:
    """One sequence's part of a step. A batch is a list of these, with the decodes first."""

    token_ids: Sequence[int]
    start_position: int  # how many of the sequence's tokens already have their KV
    block_ids: Sequence[int]  # covers at least start_position + len(token_ids) tokens
    num_logits: int  # logits are wanted for this many of the last tokens
    window_block_ids: Sequence[int] | None = None  # by default, `block_ids`
    state_read: int | None = None  # the slot with the state at `start_position`, unless that is 0
    state_writes: Mapping[int, int] | None = None  # slots for the state after that many tokens
    input_embeds: np.ndarray | None = None  # one row a token, for a program that takes them
    token_type_ids: Sequence[int] = ()  # likewise; by default, zeros
    adapter_id: int = 0  # a place in the session's `lora_modules`, from 1 on; 0 is the base model
    tiles: Sequence[Tile] = ()  # all of the sequence's
    features: Mapping[bytes, np.ndarray] | None = None  # of those in this row, by their digests
    patches_per_token: int = 0  # for a vision program, whose row is its one tile

    def table(self, role: Role) -> Sequence[int]:
        is_own = role is Role.WINDOW_BLOCK_TABLES and self.window_block_ids is not None
        return (self.window_block_ids or ()) if is_own else self.block_ids
