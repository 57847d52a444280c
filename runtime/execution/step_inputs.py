"""Lays a batch out in the padded arrays of the program contract."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hloserve.hlo_tools.contract import CacheKind, Role
from hloserve.runtime.execution.batch import TABLE_ROLES, BatchRow
from hloserve.runtime.execution.image_inputs import fill_features, fill_places

_ALIGNMENT = 64  # at which the CPU device uses an array without copying it


class StepInputs:
    """The arrays for one compiled shape. Filling costs what the batch holds, not what fits."""

    def __init__(
        self, shapes: Mapping[Role, tuple[int, ...]], block_size: int, kinds: Iterable[CacheKind]
    ) -> None:
        self.arrays = {role: _aligned_zeros(shape) for role, shape in shapes.items()}
        if Role.INPUT_EMBEDS in shapes:
            self.arrays[Role.INPUT_EMBEDS] = self.arrays[Role.INPUT_EMBEDS].view(np.float32)
        (self._tokens,), (self._rows,) = shapes[Role.INPUT_IDS], shapes[Role.SEQ_LENS]
        (self.num_logits,) = shapes[Role.LOGITS_INDICES]
        roles = {TABLE_ROLES[kind] for kind in kinds if kind in TABLE_ROLES}
        self._tables = [(role, self.arrays[role].reshape(self._rows, -1)) for role in roles]
        self._block_size = block_size
        self._used_rows = self._used_pages = 0
        self.has_embeds = True  # whether the latest step reads `input_embeds`

    def holds(self, tokens: int, rows: int, logits: int) -> bool:
        return tokens <= self._tokens and rows <= self._rows and logits <= self.num_logits

    def fill(self, rows: Sequence[BatchRow]) -> None:
        ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        starts, lengths, decodes = [0], [], 0
        for _, table in self._tables:
            table[: self._used_rows, : self._used_pages] = 0
        self._used_rows, self._used_pages = len(rows), 0
        for index, row in enumerate(rows):
            length = row.start_position + len(row.token_ids)
            ids += row.token_ids
            positions += range(row.start_position, length)
            wanted += range(len(ids) - row.num_logits, len(ids))
            starts.append(len(ids))
            lengths.append(length)
            decodes += len(ids) == index + 1
            pages = -(-length // self._block_size)
            self._used_pages = max(self._used_pages, pages)
            for role, table in self._tables:
                table[index, :pages] = row.table(role)[:pages]
        self._write(Role.INPUT_IDS, ids)
        self._write(Role.INPUT_POSITIONS, positions)
        self._write(Role.QUERY_START_LOC, starts, padding=len(ids))
        self._write(Role.SEQ_LENS, lengths)
        self._write(Role.LOGITS_INDICES, wanted)
        self.arrays[Role.REQUEST_DISTRIBUTION][:] = decodes, decodes, len(rows)
        if Role.IMAGE_PLACES in self.arrays:
            fill_places(self.arrays, rows, starts)
        if Role.EMBEDS_MASK in self.arrays:
            self.has_embeds = fill_features(self.arrays, rows, starts)
        elif Role.INPUT_EMBEDS in self.arrays:
            for row, start, end in zip(rows, starts, starts[1:], strict=False):
                self.arrays[Role.INPUT_EMBEDS][start:end] = row.input_embeds
        if (types := self.arrays.get(Role.TOKEN_TYPE_IDS)) is not None:
            for row, start, end in zip(rows, starts, starts[1:], strict=False):
                types[start:end] = row.token_type_ids or 0
        if (adapters := self.arrays.get(Role.ADAPTER_IDS)) is not None:
            for row, start, end in zip(rows, starts, starts[1:], strict=False):
                adapters[start:end] = row.adapter_id
        if Role.STATE_READS in self.arrays:
            self._fill_state(rows, starts)

    def _fill_state(self, rows: Sequence[BatchRow], starts: Sequence[int]) -> None:
        reads = [-1 if row.state_read is None else row.state_read for row in rows]
        self._write(Role.STATE_READS, reads, padding=-1)
        writes = self.arrays[Role.STATE_WRITES]
        writes.fill(-1)
        for row, start in zip(rows, starts, strict=False):
            for position, slot in (row.state_writes or {}).items():
                if 0 < (count := position - row.start_position) <= len(row.token_ids):
                    writes[start + count - 1] = slot

    def _write(self, role: Role, values: list[int], padding: int = 0) -> None:
        array = self.arrays[role]
        array.fill(padding)
        array[: len(values)] = values


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    size = 4 * math.prod(shape)
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(np.int32).reshape(shape)
