"""Brings a bundle's weights to the devices, in the forms that the passes chose."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from hloserve.common.cache import ArtifactCache, model_of
from hloserve.common.checked_files import cached_files
from hloserve.hlo_tools.bundle import WeightsFile
from hloserve.hlo_tools.manifest import Digest
from hloserve.hlo_tools.signature import Parameter
from hloserve.kernels.cpu.memory import huge_page_bytes
from hloserve.kernels.cpu.passes.pack import PACKED_WEIGHTS
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.compiler import Compiler, digest

_PACKED = "weights"  # their kind in the cache


def load_weights(
    parameters: Sequence[Parameter],
    file: WeightsFile,
    compiler: Compiler,
    devices: pjrt.Devices,
    pause: Callable[[], None] = lambda: None,
    packed: np.ndarray | None = None,
) -> tuple[dict[str, jax.Array], int]:
    """Returns the arrays by name, and how many bytes of them a step may read.

    The packed weights come from the cache, unless they are given.
    """
    arrays, size_bytes = {}, 0
    for parameter in parameters:
        if packed is not None and parameter.name == PACKED_WEIGHTS:
            parts = [packed]
        else:
            parts = _host_parts(parameter, file, compiler, len(devices.all), pause)
        size_bytes += sum(part.nbytes for part in parts)
        axis = parameter.shard_axis
        if parameter.name == PACKED_WEIGHTS:  # which also spans the room that was not needed
            parts, axis = [np.asarray(part.base) for part in parts], 0
        on_devices = list(map(jax.device_put, parts, devices.all, strict=True))
        arrays[parameter.name or ""] = devices.join(on_devices, axis)
    return arrays, size_bytes


def _host_parts(
    parameter: Parameter,
    file: WeightsFile,
    compiler: Compiler,
    count: int,
    pause: Callable[[], None],
) -> list[np.ndarray]:
    name = parameter.name or ""

    def fetch(stored: str) -> np.ndarray:
        pause()
        return file[stored]

    def transform() -> Iterator[np.ndarray]:
        return (compiler.rewrite().weight(fetch, name, rank) for rank in range(count))

    if name != PACKED_WEIGHTS:
        is_as_stored = parameter.shard_axis is None and name in file
        return [file[name]] * count if is_as_stored else list(transform())
    return cached_files(
        _PACKED,
        _packed_key(file, compiler),
        model_of(file.path.parent),
        transform,
        lambda size: huge_page_bytes(parameter.type.size_bytes)[:size],
    )


def are_packed(file: WeightsFile, compiler: Compiler) -> bool:
    return ArtifactCache().find(_PACKED, _packed_key(file, compiler)) is not None


def _packed_key(file: WeightsFile, compiler: Compiler) -> str:
    return digest(compiler.passes_key, file_identity(file.path))


def weights_digest(file: WeightsFile) -> bytes:
    """A hash of the file's contents, so that it is the same on every host."""

    def compute() -> list[bytes]:
        with file.path.open("rb") as opened:
            return [hashlib.file_digest(opened, Digest).digest()]

    key, model = file_identity(file.path), model_of(file.path.parent)
    return file.known_digest or bytes(cached_files("digests", key, model, compute)[0])


def file_identity(path: Path) -> str:
    status = path.stat()
    return digest(
        path.resolve(), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    )
