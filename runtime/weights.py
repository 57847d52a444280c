"""Brings a bundle's weights to the devices, in the forms that the passes chose."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import xxhash

from hloserve.hlo_tools.bundle import WeightsFile
from hloserve.hlo_tools.signature import Parameter
from hloserve.kernels.cpu.memory import huge_page_bytes
from hloserve.kernels.cpu.pack import PACKED_WEIGHTS
from hloserve.runtime import pjrt
from hloserve.runtime.checked_files import cached_files
from hloserve.runtime.compiler import Compiler, digest


def load_weights(
    parameters: Sequence[Parameter], file: WeightsFile, compiler: Compiler, devices: pjrt.Devices
) -> tuple[dict[str, jax.Array], int]:
    """Returns the arrays by name, and how many bytes of them a step may read."""
    arrays, ranks, size_bytes = {}, range(len(devices.all)), 0

    def transformed(name: str, rank: int) -> np.ndarray:
        return compiler.rewrite().weight(file.__getitem__, name, rank)

    def allocator(capacity: int) -> Callable[[int], np.ndarray]:
        def allocate(used: int) -> np.ndarray:
            nonlocal size_bytes
            size_bytes += used - capacity
            return huge_page_bytes(capacity)

        return allocate

    for parameter in parameters:
        name = parameter.name or ""
        if name == PACKED_WEIGHTS:
            parts = cached_files(
                "weights",
                digest(compiler.passes_key, _identity(file.path)),
                f"packed weights of {file.path.parent}",
                lambda: (transformed(PACKED_WEIGHTS, rank) for rank in ranks),
                allocator(parameter.type.size_bytes),
            )
        elif parameter.shard_axis is None:
            parts = [file[name]] * len(ranks)
        else:
            parts = [transformed(name, rank) for rank in ranks]
        size_bytes += sum(part.nbytes for part in parts)
        axis = 0 if name == PACKED_WEIGHTS else parameter.shard_axis
        arrays[name] = devices.join(list(map(jax.device_put, parts, devices.all)), axis)
    return arrays, size_bytes


def weights_digest(file: WeightsFile) -> bytes:
    """A hash of the file's contents, so that it is the same on every host."""

    def compute() -> list[bytes]:
        with file.path.open("rb") as opened:
            return [hashlib.file_digest(opened, xxhash.xxh3_128).digest()]

    return bytes(cached_files("digests", _identity(file.path), f"hash of {file.path}", compute)[0])


def _identity(path: Path) -> str:
    status = path.stat()
    return digest(
        path.resolve(), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    )
