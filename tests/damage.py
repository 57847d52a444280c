"""Damages files as a failing disk does."""

import os


def flip_bit(path, offset=None):
    """The file keeps its size and its modification time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
