"""The wire protocol that moves leased blocks. Every message has a size that its reader knows.

    server: GREETING, a nonce
    reader: REQUEST, signed together with the server's nonce
    server: one byte that grants or refuses, signed together with the request
    server: the blocks, in batches; within a batch, layer after layer

Both sides prove that they hold the secret, so a lease alone, which clients can see, reads nothing.
"""

import contextlib
import hmac
import ipaddress
import os
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.runtime.kv.device_pool import DevicePool, Group, Layers, Staging
from hloserve.runtime.kv.lease import GrantTable, Lease, Signer, TransferError

GREETING = b"hloserve-kv-1\n"
NONCE_BYTES = 16
SIGNATURE_BYTES = 32
REQUEST = struct.Struct("<16s16sI")  # lease id, the reader's nonce, leading blocks to skip
GRANTED, REFUSED = b"\1", b"\0"
BATCH_BYTES = 4 << 20
MAX_CONNECTIONS = 128


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    if not host or (":" in host and not bracketed) or not port.isdecimal() or int(port) > 65535:
        raise HloserveError(
            f"the KV address is {address!r}; write HOST:PORT, such as 10.0.0.5:5600 or [::1]:5600"
        )
    return host, int(port)


class BlockServer:
    """Serves each lease in `grants` once, and reports whether it went through to `on_end`."""

    def __init__(
        self,
        address: str,
        pool: DevicePool,
        signer: Signer,
        timeout_s: float,
        on_end: Callable[[int | None], None],  # the bytes sent, or None on failure
    ) -> None:
        self._pool, self._signer, self._timeout_s, self._on_end = pool, signer, timeout_s, on_end
        self._listener = _listen(address)
        self.address = f"{address.rpartition(':')[0]}:{self._listener.getsockname()[1]}"
        self.grants = GrantTable()
        self.sending: set[bytes] = set()
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="hloserve-kv", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Ends the unread leases. A transfer under way holds the pool, and runs to its end."""
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.grants.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                self._closed.wait(0.1)  # out of file descriptors, unless closed
                continue
            if self._slots.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                self._answer(_Channel(connection, self._timeout_s))
        finally:
            self._slots.release()

    def _answer(self, channel: _Channel) -> None:
        nonce = os.urandom(NONCE_BYTES)
        channel.send(GREETING + nonce)
        message = channel.receive(REQUEST.size + SIGNATURE_BYTES)
        request, signature = message[: REQUEST.size], message[REQUEST.size :]
        if not hmac.compare_digest(signature, self._signer.sign("read", nonce + request)):
            return
        lease_id, _, skip = REQUEST.unpack(request)
        grant = self.grants.claim(lease_id)
        if grant is None:
            channel.send(REFUSED + self._signer.sign("serve", REFUSED + request))
            return
        self.sending.add(lease_id)
        sent = None
        try:
            channel.send(GRANTED + self._signer.sign("serve", GRANTED + request))
            _send_blocks(channel, grant.block_ids[skip:], self._pool)
            sent = self._pool.bytes_of(grant.block_ids[skip:])
        finally:
            grant.release()
            self._on_end(sent)
            self.sending.remove(lease_id)


def read_blocks(
    lease: Lease,
    skip: int,
    block_ids: Sequence[int],
    pool: DevicePool,
    signer: Signer,
    timeout_s: float,
) -> None:
    """Pulls a verified lease's blocks. After a failure, `block_ids` hold unspecified bytes."""
    try:
        with socket.create_connection(parse_address(lease.address), timeout_s) as connection:
            channel = _Channel(connection, timeout_s)
            _ask(channel, lease, skip, signer)
            _receive_blocks(channel, block_ids, pool)
    except OSError as error:
        raise TransferError(f"the read from {lease.address} failed: {error}") from error


def _ask(channel: _Channel, lease: Lease, skip: int, signer: Signer) -> None:
    greeting = channel.receive(len(GREETING) + NONCE_BYTES)
    if not greeting.startswith(GREETING):
        raise TransferError(f"{lease.address} does not speak this version of the KV protocol")
    request = REQUEST.pack(bytes.fromhex(lease.lease_id), os.urandom(NONCE_BYTES), skip)
    channel.send(request + signer.sign("read", greeting[len(GREETING) :] + request))
    reply = channel.receive(1 + SIGNATURE_BYTES)
    if not hmac.compare_digest(reply[1:], signer.sign("serve", reply[:1] + request)):
        raise TransferError(f"{lease.address} does not hold the shared secret")
    if reply[:1] != GRANTED:
        raise TransferError(f"{lease.address} refused the lease: it has expired or been read")


# An idle pool moves a batch at a time, through one buffer that stays in the processor's cache.
# A busy one gives a turn only once a step, so each turn moves all that it can.


def _send_blocks(channel: _Channel, block_ids: Sequence[int], pool: DevicePool) -> None:
    batches, reused_staging = deque(_split(block_ids, pool)), cache(Group.staging)

    def gather_rest() -> deque[Callable[[], Staging]]:
        return deque(pool.gather(ids, pool.group_of(ids[0]).staging(len(ids))) for ids in batches)

    while batches and pool.is_idle():
        ids = batches.popleft()
        into = reused_staging(pool.group_of(ids[0]), len(ids))
        finish = pool.call(partial(pool.gather, ids, into))
        channel.send(finish().buffer.data)
    rest = pool.call(gather_rest) if batches else deque()
    while rest:
        channel.send(rest.popleft()().buffer.data)


def _receive_blocks(channel: _Channel, block_ids: Sequence[int], pool: DevicePool) -> None:
    arrived: list[tuple[np.ndarray, Layers]] = []
    reused_staging = cache(Group.staging)

    def land() -> None:
        while arrived:
            pool.scatter(*arrived.pop())

    for ids in _split(block_ids, pool):
        group = pool.group_of(ids[0])
        into = group.staging(len(ids)) if arrived else reused_staging(group, len(ids))
        channel.receive_into(into.buffer.data)
        arrived.append((ids, into.layers))
        if pool.is_idle():
            pool.call(land)
    if arrived:
        pool.call(land)


def _split(block_ids: Sequence[int], pool: DevicePool) -> list[np.ndarray]:
    batches = []
    for group, run in groupby(block_ids, pool.group_of):
        ids, size = np.array(list(run), np.int32), max(1, BATCH_BYTES // group.block_bytes)
        batches += [ids[i : i + size] for i in range(0, len(ids), size)]
    return batches


def _listen(address: str) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(*parse_address(address), type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(where[0]).is_unspecified:
            raise HloserveError(
                f"the KV address is {address!r}, but leases tell peers to connect to it; "
                "name this host as they reach it"
            )
        return socket.create_server(where, family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        raise HloserveError(
            f"cannot listen on the KV address {address!r} ({error}); choose a free local port"
        ) from error


class _Channel:
    """A socket on which each whole message has a deadline, however slowly its bytes drip."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._timeout_s = connection, timeout_s

    def send(self, data: Any) -> None:
        self._connection.settimeout(self._timeout_s)
        self._connection.sendall(data)

    def receive(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)

    def receive_into(self, view: memoryview) -> None:
        deadline = time.monotonic() + self._timeout_s
        while view:
            if (left_s := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._connection.settimeout(left_s)
            if not (count := self._connection.recv_into(view)):
                raise ConnectionError("the peer closed the connection")
            view = view[count:]
