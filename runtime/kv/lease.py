"""Leases: signed, expiring rights to read some blocks once."""

import hmac
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from hloserve.common.errors import HloserveError

MAX_FIELD_LENGTH = 300
# The issuer's clock decides when a lease ends. A reader's clock only rules out long-dead ones.
MAX_CLOCK_SKEW_S = 300


class TransferError(HloserveError):
    """A lease was refused, or its blocks did not arrive."""


@dataclass(frozen=True)
class Signer:
    secret: bytes

    def __repr__(self) -> str:
        return "Signer(...)"

    def sign(self, purpose: str, message: bytes) -> bytes:
        """`purpose` keeps a signature made for one use from passing in another."""
        return hmac.digest(self.secret, f"hloserve-kv-1 {purpose}\0".encode() + message, "sha256")


@dataclass(frozen=True)
class Lease:
    """Only strings and whole numbers, since a router may round floats."""

    lease_id: str
    address: str
    num_blocks: int
    expires_at: int  # Unix seconds
    model: str  # a keyed digest of the weights and the KV layout
    contents: str  # a keyed digest of what the blocks hold

    def to_json(self, signer: Signer) -> dict[str, Any]:
        return {**asdict(self), "signature": self._signature(signer)}

    @classmethod
    def from_json(cls, untrusted: object, signer: Signer) -> Lease:
        types = {field.name: field.type for field in fields(cls)} | {"signature": str}
        if not isinstance(untrusted, Mapping) or not all(
            _is_plain(untrusted.get(name), kind) for name, kind in types.items()
        ):
            raise TransferError("the lease is malformed; pass on what register_read returned")
        lease = cls(**{field.name: untrusted[field.name] for field in fields(cls)})
        if not hmac.compare_digest(untrusted["signature"], lease._signature(signer)):
            raise TransferError("the lease's signature is wrong; give both workers the same secret")
        if lease.expires_at + MAX_CLOCK_SKEW_S < time.time():
            raise TransferError("the lease has expired; read it sooner, or check both clocks")
        return lease

    def _signature(self, signer: Signer) -> str:
        return signer.sign("lease", json.dumps(asdict(self), sort_keys=True).encode()).hex()


def _is_plain(value: Any, kind: object) -> bool:
    if type(value) is not kind:
        return False
    if kind is int:
        return 0 <= value < 2**63
    return len(value) <= MAX_FIELD_LENGTH and value.isascii()


@dataclass(frozen=True)
class Grant:
    """The issuer's record of a lease."""

    block_ids: tuple[int, ...]
    deadline: float  # on the monotonic clock
    release: Callable[[], None]


class GrantTable:
    """The leases that nobody has read yet. Each one leaves once: claimed, or expired."""

    def __init__(self) -> None:
        self.num_expired = 0
        self._grants: dict[bytes, Grant] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._reaper = threading.Thread(target=self._reap, name="hloserve-kv-leases", daemon=True)
        self._reaper.start()

    def __len__(self) -> int:
        return len(self._grants)

    def add(self, lease_id: bytes, grant: Grant) -> None:
        with self._changed:
            self._grants[lease_id] = grant
            self._changed.notify()

    def claim(self, lease_id: bytes) -> Grant | None:
        """The caller must release the grant. It no longer expires."""
        with self._changed:
            return self._grants.pop(lease_id, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._reaper.join()

    def _reap(self) -> None:
        with self._changed:
            while True:
                now = time.monotonic()
                for lease_id, grant in list(self._grants.items()):
                    if self._closed or grant.deadline <= now:
                        grant.release()
                        self.num_expired += 1
                        del self._grants[lease_id]
                if self._closed:
                    return
                waits = (grant.deadline - now for grant in self._grants.values())
                self._changed.wait(min(waits, default=None))
