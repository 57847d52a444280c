"""The PJRT adapter: the one place that uses JAX's unstable names for compiling and running."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir

Executable = Any

# Handing each step to another thread and back would cost two wake-ups, on cores that are busy.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def best_platform() -> str:
    return {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())


class Devices:
    """The devices of a session. Each runs the same program on its own part of the data."""

    def __init__(self, platform: str, count: int) -> None:
        try:
            found = jax.local_devices(backend=platform)
        except RuntimeError as error:
            raise HloserveError(
                f"platform is {platform}, but JAX finds no such device; install hloserve's "
                f"`{platform}` extra, or leave --platform out"
            ) from error
        if count > len(found):
            hint = f", or set JAX_NUM_CPU_DEVICES={count}" if platform == "cpu" else ""
            raise HloserveError(
                f"tensor_parallel_size is {count}, but there are {len(found)} {platform} devices; "
                f"lower it{hint}"
            )
        self.platform, self.all = platform, tuple(found[:count])
        self._client, self._list = found[0].client, _jax.DeviceList(self.all)
        self.description = f"{found[0].device_kind} {self._client.platform_version}"

    def free_bytes(self) -> int | None:
        """On the device that has the least, or None if its allocator keeps no count."""
        statistics = [device.memory_stats() or {} for device in self.all]
        if not all(each.get("bytes_limit", 0) > 0 for each in statistics):
            return None
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in statistics)

    def compile(self, text_or_bytecode: bytes) -> Executable:
        with mlir.context():
            module = mlir.parse(text_or_bytecode)
            return self._client.compile_and_load(module, self._list, self._options())

    def serialize(self, executable: Executable) -> bytes:
        return self._client.serialize_executable(executable)

    def deserialize(self, serialized: bytes) -> Executable:
        return self._client.deserialize_executable(serialized, self._list, self._options())

    def sharding(self, axis: int | None = None) -> jax.sharding.Sharding:
        if len(self.all) == 1:
            return jax.sharding.make_single_device_sharding(self.all[0])
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "model")
        return NamedSharding(Mesh(np.array(self.all), ("model",)), spec)

    def join(self, parts: Sequence[jax.Array], axis: int | None) -> jax.Array:
        """One array of each device's part. With no axis, each is taken to hold the whole."""
        if len(parts) == 1:
            return parts[0]
        shape = [size * len(parts) if i == axis else size for i, size in enumerate(parts[0].shape)]
        return jax.make_array_from_single_device_arrays(tuple(shape), self.sharding(axis), parts)

    def _options(self) -> Any:
        assignment = np.array(self.all).reshape(-1, 1)
        return backend.get_compile_options(len(self.all), 1, assignment)


def execute(executable: Executable, arguments: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """Returns each output's part on each device. PJRT checks only the arguments' byte sizes."""
    return executable.execute_sharded(arguments).disassemble_into_single_device_arrays()


def compiled_hlo(executable: Executable) -> bytes:
    return executable.hlo_modules()[0].as_serialized_hlo_module_proto()


def release_host_memory() -> None:
    """PJRT keeps the host array behind a dropped buffer until its next call."""
    _jax.collect_garbage()
