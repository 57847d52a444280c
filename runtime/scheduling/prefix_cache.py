"""Finds computed blocks by the tokens that lead up to them."""

import hashlib
from array import array
from collections import OrderedDict


def root_hash(cache_salt: str | None, adapter_digest: bytes = b"") -> bytes:
    salt = b"" if cache_salt is None else b"salt:" + cache_salt.encode(errors="surrogatepass")
    return hashlib.sha256(b"root:" + hashlib.sha256(salt).digest() + adapter_digest).digest()


def chain_hash(parent: bytes, token_ids: array, tile_names: bytes = b"") -> bytes:
    """Names a block by its tokens and, through `parent`, by all earlier ones and the salt."""
    return hashlib.sha256(parent + token_ids.tobytes() + tile_names).digest()


class PrefixCache:
    """Maps hashes to full blocks. A block that nobody holds is idle, and may be evicted."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def __contains__(self, block_id: int) -> bool:
        return block_id in self._hashes

    def add(self, block_hash: bytes, block_id: int) -> None:
        """A second block with the same contents stays private to its sequence."""
        if self.blocks.setdefault(block_hash, block_id) == block_id:
            self._hashes[block_id] = block_hash

    def remove(self, block_id: int) -> bytes:
        block_hash = self._hashes.pop(block_id)
        del self.blocks[block_hash]
        return block_hash
