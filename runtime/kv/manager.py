"""The owner of the KV pool: lends it to steps, and moves blocks to the host and to peers."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import jax
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.runtime.kv.buffers import BufferSpec, DeviceBufferRef
from hloserve.runtime.kv.device_pool import DevicePool, Group, Layers
from hloserve.runtime.kv.lease import Grant, Lease, Signer, TransferError
from hloserve.runtime.kv.transfer import BlockServer, read_blocks

MAX_PARALLEL_COPIES = 16


@dataclass(frozen=True)
class TransferStats:
    """Transfers with peers, in both directions."""

    done: int
    failed: int
    in_flight: int
    sent_bytes: int
    received_bytes: int
    live_leases: int
    expired_leases: int


class KVCacheManager:
    """Owns one buffer a layer. Safe to use from any thread.

    A host copy takes effect before any step or copy that is asked for later. A lease or a read
    pins its blocks until it ends: no copy may write them, and the caller's steps must not.
    """

    def __init__(
        self,
        refs: Sequence[DeviceBufferRef],
        spec: BufferSpec | None = None,
        *,
        address: str | None = None,
        secret: str | bytes | None = None,
        fingerprint: str = "",
        groups: Sequence[int] | None = None,
    ) -> None:
        """Buffers with the same number in `groups` share block ids, which follow lower groups'."""
        self._pool = DevicePool(refs, spec or BufferSpec(), groups or [0] * len(refs))
        self.groups = self._pool.groups
        self.num_blocks, self.slice_byte_size = self._pool.num_blocks, self._pool.slice_byte_size
        self._copiers = ThreadPoolExecutor(MAX_PARALLEL_COPIES, "hloserve-kv-read")
        self._lock = threading.Lock()  # guards the two counters
        self._pins: Counter[int] = Counter()
        self._counts: Counter[str] = Counter()
        self._signer: Signer | None = None
        self._server: BlockServer | None = None
        self._closed = False
        if address is not None or secret is not None:
            self.enable_transfers(secret, address, fingerprint)

    def enable_transfers(
        self,
        secret: str | bytes | None,
        address: str | None = None,
        fingerprint: str = "",
        timeout_s: float = 15.0,
    ) -> None:
        """Lets it read from peers of the same secret and `fingerprint`, and serve at `address`."""
        if not secret:
            raise HloserveError("transfers need a secret; make one with `openssl rand -hex 32`")
        self.disable_transfers()
        signer = Signer(os.fsencode(secret))
        layout = [str(ref.dtype) for ref in self._pool.refs], self.slice_byte_size
        self._model = signer.sign("model", repr((fingerprint, layout)).encode()).hex()
        if address is not None:
            self._server = BlockServer(address, self._pool, signer, timeout_s, self._count_send)
        self._signer, self._timeout_s = signer, timeout_s

    def disable_transfers(self) -> None:
        """Stops listening, and ends the unread leases."""
        if self._server is not None:
            self._server.close()
        self._signer = self._server = None

    @property
    def address(self) -> str | None:
        """Where peers connect, with the real port if 0 was asked for."""
        return self._server.address if self._server else None

    @property
    def pinned_blocks(self) -> frozenset[int]:
        with self._lock:
            return frozenset(self._pins)

    def step[T](self, run: Callable[[list[jax.Array]], tuple[list[jax.Array], T]]) -> T:
        """Gives `run` the buffers to donate. It returns their successors, and its own result."""
        self._check_open()
        return self._pool.step(run)

    def copy_to_host(self, block_ids: Iterable[int]) -> Future[Layers]:
        """Resolves to one uint8 array `[blocks, slice_byte_size]` a layer."""
        ids, pool = np.array(self._check(block_ids), np.int32), self._pool
        group = self._one_group(ids)
        started = pool.submit(lambda: pool.gather(ids, group.staging(len(ids))))
        return self._copiers.submit(lambda: started.result()().layers)

    def copy_from_host(self, block_ids: Iterable[int], layers: Layers) -> Future[None]:
        """Writes what `copy_to_host` returned. Leave `layers` unchanged until it resolves."""
        ids = np.array(self._check(block_ids, writing=True), np.int32)
        pool, layers = self._pool, list(layers)
        expected = [f"uint8{[len(ids), size]}" for size in self._one_group(ids).slice_byte_size]
        given = [f"{layer.dtype}{list(layer.shape)}" for layer in layers]
        if given != expected:
            raise HloserveError(f"layers are {given}; for these blocks they must be {expected}")
        return pool.submit(lambda: pool.scatter(ids, layers))

    def register_read(
        self,
        block_ids: Iterable[int],
        lease_s: float = 30.0,
        *,
        contents: bytes = b"",
        on_release: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """Returns a lease, fit for JSON, that lets a peer which names `contents` read once."""
        ids = self._check(block_ids)
        if self._server is None or self._signer is None:
            raise HloserveError("register_read needs a manager with an address and a secret")
        if not 0 < lease_s <= 86_400:
            raise HloserveError(f"lease_s is {lease_s!r}; it must be above 0, and at most a day")

        def release() -> None:
            self._unpin(ids)
            on_release()

        lease_id, expires_at = os.urandom(16), math.ceil(time.time() + lease_s)
        self._pin(ids)
        self._server.grants.add(lease_id, Grant(ids, time.monotonic() + lease_s, release))
        digest = self._signer.sign("contents", contents).hex()
        address = self._server.address
        lease = Lease(lease_id.hex(), address, len(ids), expires_at, self._model, digest)
        return lease.to_json(self._signer)

    def start_read(
        self, lease: object, block_ids: Iterable[int], *, contents: bytes = b"", skip: int = 0
    ) -> Future[None]:
        """Pulls the leased blocks, less the first `skip`, into `block_ids`.

        `lease` is untrusted. A fault in it or in the transfer is the future's `TransferError`.
        """
        ids, signer = self._check(block_ids, writing=True, allow_empty=True), self._signer
        if signer is None:
            raise HloserveError("start_read needs a manager with a secret")
        self._pin(ids)
        self._count(reading=1)
        return self._copiers.submit(self._read, signer, lease, ids, contents, skip)

    def stats(self) -> TransferStats:
        server = self._server
        sending, unread = (len(server.sending), len(server.grants)) if server else (0, 0)
        with self._lock:
            counts = self._counts.copy()
        return TransferStats(
            done=counts["done"],
            failed=counts["failed"],
            in_flight=counts["reading"] + sending,
            sent_bytes=counts["sent_bytes"],
            received_bytes=counts["received_bytes"],
            live_leases=unread + sending,
            expired_leases=server.grants.num_expired if server else 0,
        )

    def close(self) -> None:
        """Refuses new work, waits for the copies that it started, and lets go of the buffers."""
        if self._closed:
            return
        self._closed = True
        self.disable_transfers()
        self._copiers.shutdown()
        self._pool.flush()
        del self._pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(
        self, signer: Signer, untrusted: object, ids: tuple[int, ...], contents: bytes, skip: int
    ) -> None:
        try:
            lease = Lease.from_json(untrusted, signer)
            if lease.model != self._model:
                raise TransferError("the lease is for other weights or another KV layout")
            if lease.contents != signer.sign("contents", contents).hex():
                raise TransferError("the lease is for other contents: another prompt or cache salt")
            if skip < 0 or lease.num_blocks - skip != len(ids):
                raise TransferError(
                    f"the lease has {lease.num_blocks} blocks and skip is {skip}, but there are "
                    f"{len(ids)} block_ids; give one for each block that is read"
                )
            read_blocks(lease, skip, ids, self._pool, signer, self._timeout_s)
            self._count(done=1, received_bytes=self._pool.bytes_of(ids))
        except Exception:
            self._count(failed=1)
            raise
        finally:
            self._unpin(ids)
            self._count(reading=-1)

    def _one_group(self, block_ids: np.ndarray) -> Group:
        group = self._pool.group_of(block_ids.min())
        if block_ids.max() >= group.ids.stop:
            raise HloserveError("block_ids are of several groups; copy one group at a time")
        return group

    def _check_open(self) -> None:
        if self._closed:
            raise HloserveError("the KV cache manager is closed; make a new one")

    def _check(
        self, block_ids: Iterable[int], writing: bool = False, allow_empty: bool = False
    ) -> tuple[int, ...]:
        self._check_open()
        ids = tuple(block_ids)
        if not ids and not allow_empty:
            raise HloserveError("block_ids is empty; name at least one block")
        for block in ids:
            if not isinstance(block, Integral) or not 0 <= int(block) < self.num_blocks:
                raise HloserveError(f"block id {block!r} is not in 0 to {self.num_blocks - 1}")
            if writing and block in self._pins:
                raise HloserveError(f"block {block} is pinned by a transfer; wait for it to end")
        if writing and len(set(ids)) < len(ids):
            raise HloserveError("block_ids names a block twice; write each block once")
        return tuple(map(int, ids))

    def _pin(self, block_ids: tuple[int, ...]) -> None:
        with self._lock:
            self._pins.update(block_ids)

    def _unpin(self, block_ids: tuple[int, ...]) -> None:
        with self._lock:
            self._pins -= Counter(block_ids)

    def _count(self, **changes: int) -> None:
        with self._lock:
            self._counts.update(changes)

    def _count_send(self, num_bytes: int | None) -> None:
        if num_bytes is None:
            self._count(failed=1)
        else:
            self._count(done=1, sent_bytes=num_bytes)
