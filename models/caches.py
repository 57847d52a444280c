"""What a layer keeps from step to step. A pair `(kv_heads, head_dim)` is every token's KV."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import CacheKind


@dataclass(frozen=True)
class Window:
    """The KV of the last `window` tokens. Blocks behind those go back to the pool."""

    kv_heads: int
    head_dim: int
    window: int


@dataclass(frozen=True)
class Latent:
    """One vector for every token, for `ops.latent_attention`."""

    size: int


@dataclass(frozen=True)
class State:
    """One float32 array for each request, for `ops.recurrent` or `ops.gated_delta`."""

    shape: tuple[int, ...]


Cache = tuple[int, int] | Window | Latent | State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WindowPool:
    """The pool that a step gets for a `Window`. Hand it to `ops.paged_attention` as it is."""

    array: Any
    window: int = field(metadata={"static": True})


def kind_of(cache: Cache) -> CacheKind:
    return {Window: CacheKind.WINDOWED, State: CacheKind.STATE}.get(type(cache), CacheKind.PAGED)


def pool_types(
    caches: Sequence[Cache], counts: Mapping[CacheKind, Any], block_size: int
) -> list[Any]:
    """Each cache's pool, with a shape and a dtype in place of its array."""

    def pool(cache: Cache) -> Any:
        def blocks(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((counts[kind_of(cache)], block_size, *shape), jnp.float16)

        match cache:
            case State(shape):
                return jax.ShapeDtypeStruct((counts[CacheKind.STATE], *shape), jnp.float32)
            case Latent(size):
                return blocks(1, 1, size)
            case Window(kv_heads, head_dim, window):
                return WindowPool(blocks(2, kv_heads, head_dim), window)
        return blocks(2, *cache)

    return list(map(pool, caches))


def check_caches(caches: Any) -> None:
    def is_valid(cache: Any) -> bool:
        if isinstance(cache, State):
            return np.ndim(cache.shape) == 1 and all(map(is_size, cache.shape or [0]))
        if isinstance(cache, Window | Latent):
            return all(map(is_size, astuple(cache)))
        return np.shape(cache) == (2,) and all(map(is_size, cache))

    if not isinstance(caches, Sequence) or not all(map(is_valid, caches)):
        raise HloserveError(
            f"kv_shapes is {caches!r}; give (kv_heads, head_dim), or a Window, a Latent or a "
            "State, for each layer"
        )


def is_size(value: Any) -> bool:
    return isinstance(value, int | np.integer) and 0 < int(value) < 2**31
