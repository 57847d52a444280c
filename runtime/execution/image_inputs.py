"""Fills the roles that only images have a use for."""

from collections.abc import Mapping, Sequence

import numpy as np

from hloserve.hlo_tools.contract import Role
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.requests.tiles import tiles_within


def fill_features(
    arrays: Mapping[Role, np.ndarray], rows: Sequence[BatchRow], starts: Sequence[int]
) -> bool:
    """For a step whose other roles are filled. Returns whether it wrote to `input_embeds`."""
    mask, positions = arrays[Role.EMBEDS_MASK], arrays.get(Role.ROPE_POSITIONS)
    mask.fill(0)
    if positions is not None:
        positions[: starts[-1]] = arrays[Role.INPUT_POSITIONS][: starts[-1], None]
    has_features = False
    for index, row in enumerate(rows):
        if not row.tiles:
            continue
        start, end = row.start_position, row.start_position + len(row.token_ids)
        for tile in tiles_within(row.tiles, start, end):
            assert row.features is not None
            first, last, offset = max(tile.start, start), min(tile.end, end), starts[index] - start
            features = row.features[tile.digest][first - tile.start : last - tile.start]
            arrays[Role.INPUT_EMBEDS][offset + first : offset + last] = features
            mask[offset + first : offset + last], has_features = 1, True
            if tile.is_mutual:
                arrays[Role.REQUEST_DISTRIBUTION][1] = max(
                    arrays[Role.REQUEST_DISTRIBUTION][1], index + 1
                )
        if positions is not None:
            _place_on_three_axes(positions[starts[index] : starts[index + 1]], row)
    return has_features


def fill_places(
    arrays: Mapping[Role, np.ndarray], rows: Sequence[BatchRow], starts: Sequence[int]
) -> None:
    """For a vision program."""
    arrays[Role.PATCH_START_LOC][:] = arrays[Role.QUERY_START_LOC] * rows[0].patches_per_token
    for row, start in zip(rows, starts, strict=False):
        (tile,) = row.tiles
        places = arrays[Role.IMAGE_PLACES][start : start + tile.size]
        places[:, 0], places[:, 1] = np.divmod(np.arange(tile.size), tile.columns)
        places[:, 2:] = tile.rows, tile.columns


def _place_on_three_axes(positions: np.ndarray, row: BatchRow) -> None:
    """A tile's tokens add their row and column to its start. It is as long as its longer side."""
    start, behind = row.start_position, 0
    for tile in tiles_within(row.tiles, 0, start + len(positions)):
        saved = tile.size - max(tile.rows, tile.columns)
        if tile.end <= start:
            behind += saved
            continue
        own = positions[max(tile.start - start, 0) : tile.end - start]
        index = np.arange(len(own)) + max(start - tile.start, 0)
        own += np.stack([0 * index, *np.divmod(index, tile.columns)], axis=1) - index[:, None]
        positions[tile.end - start :] -= saved
    positions -= behind
