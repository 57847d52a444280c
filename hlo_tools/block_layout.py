"""How a program's KV buffers divide into blocks."""

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import DEFAULT_BLOCK_SIZE, CacheKind
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.pool_sizes import Sizes
from hloserve.hlo_tools.scan import Scan
from hloserve.hlo_tools.signature import DTYPES, TensorType


def block_layout(found: Scan, options: SessionOptions) -> tuple[int, tuple[int, ...], Sizes]:
    """The block size, each layer's bytes a block, and the numbers of blocks that are fixed."""
    block_sizes, slices = set(), []
    fixed: Sizes = {}
    for p, kind in zip(found.kv_caches, found.cache_kinds, strict=True):
        first, *rest = p.type.dims
        item = DTYPES[p.type.dtype].itemsize
        if kind is CacheKind.STATE:
            size = TensorType(p.type.dtype, tuple(rest)).size_bytes
        elif rest:
            size = TensorType(p.type.dtype, tuple(rest)).size_bytes
            for name, actual in (("block_size", rest[0]), ("slice_byte_size", size)):
                if getattr(options, name) not in (None, actual):
                    raise HloserveError(
                        f"{name} is {getattr(options, name)}, but the KV buffer {p} has {actual}; "
                        f"leave --{name} out, or export the model again"
                    )
            block_sizes.add(rest[0])
        elif options.block_size is None or options.slice_byte_size is None:
            raise HloserveError(
                f"the KV buffer {p} is flat, so its shape gives no block layout; give "
                "--block_size (tokens a block) and --slice_byte_size (bytes a block of one layer)"
            )
        else:
            size = options.slice_byte_size
            if size % item or (first or 0) * item % size:
                raise HloserveError(
                    f"slice_byte_size is {size:,}; it must be a whole number of elements, and "
                    f"divide the KV buffer {p}"
                )
            first = first and first * item // size
        slices.append(size)
        if first is not None and fixed.setdefault(kind, first) != first:
            raise HloserveError(
                "the KV buffers hold different numbers of blocks; give all the same"
            )
    if len(block_sizes) > 1:
        raise HloserveError(
            "the paged and windowed buffers differ in block_size; give all the same"
        )
    block_size = block_sizes.pop() if block_sizes else options.block_size
    return block_size or DEFAULT_BLOCK_SIZE, tuple(slices), fixed
