"""The only code that touches the KV buffers: steps, and the copies that run between them."""

import ctypes
import operator
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.runtime.kv.buffers import BufferSpec, DeviceBufferRef

Layers = list[np.ndarray]  # one uint8 array [blocks, slice_byte_size] a layer


@dataclass(frozen=True)
class Staging:
    """Host memory for some blocks."""

    buffer: np.ndarray
    layers: Layers  # views that divide `buffer`


@dataclass(frozen=True)
class Group:
    """Buffers that share their block ids. One group's ids follow those of the group before."""

    ids: range
    layers: tuple[int, ...]
    slice_byte_size: tuple[int, ...]

    @property
    def block_bytes(self) -> int:
        return sum(self.slice_byte_size)

    def staging(self, num_blocks: int) -> Staging:
        buffer = np.empty(num_blocks * self.block_bytes, np.uint8)
        layers = np.split(buffer, num_blocks * np.cumsum(self.slice_byte_size)[:-1])
        return Staging(buffer, [layer.reshape(num_blocks, -1) for layer in layers])


class DevicePool:
    """Runs steps and copies one at a time, in the order they were asked for.

    `gather` and `scatter` take blocks of one group, and may be called only
    from an operation given to `submit` or `call`.
    """

    def __init__(
        self, refs: Sequence[DeviceBufferRef], spec: BufferSpec, groups: Sequence[int]
    ) -> None:
        if not refs or len(groups) != len(refs):
            raise HloserveError("give one buffer a layer, and one of `groups` for each")
        self.refs = tuple(refs)
        self.slice_byte_size = tuple(spec.resolve(ref) for ref in self.refs)
        self.groups: list[Group] = []
        self.num_blocks = 0
        for label in sorted(set(groups)):
            layers = tuple(index for index, each in enumerate(groups) if each == label)
            slices = tuple(self.slice_byte_size[index] for index in layers)
            counts = {refs[i].nbytes // size for i, size in zip(layers, slices, strict=True)}
            if len(counts) > 1:
                raise HloserveError(
                    f"the buffers hold {sorted(counts)} blocks; give one buffer a layer, all with "
                    "the same number of blocks"
                )
            first, self.num_blocks = self.num_blocks, self.num_blocks + counts.pop()
            self.groups.append(Group(range(first, self.num_blocks), layers, slices))
        devices = {device for ref in self.refs for device in ref.array.devices()}
        self.in_host_memory = len(devices) == 1 and devices.pop().platform == "cpu"
        self._ever_donated = False
        self._viewed: list[jax.Array] = []  # `_views` is valid only while these are the buffers
        self._views: Layers = []
        self._lock = threading.Lock()
        self._queue: deque[tuple[Callable[[], Any], Future]] = deque()
        self._worker = ThreadPoolExecutor(1, "hloserve-kv-copy")
        self._helper = ThreadPoolExecutor(1, "hloserve-kv-fill")
        self._filled = np.zeros(self.num_blocks, bool)  # by a scatter

    def step[T](self, run: Callable[[list[jax.Array]], tuple[list[jax.Array], T]]) -> T:
        with self._lock:
            self._run_queue()
            return self._donate(run)

    def submit[T](self, operation: Callable[[], T]) -> Future[T]:
        """Queues `operation`. It runs before any step that is asked for later."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._queue.append((operation, future))
        self._worker.submit(self.flush)
        return future

    def call[T](self, operation: Callable[[], T]) -> T:
        """Like `submit(operation).result()`, but on this thread if the pool is free."""
        if not self._lock.acquire(blocking=False):
            return self.submit(operation).result()
        try:
            self._run_queue()
            return operation()
        finally:
            self._lock.release()

    def flush(self) -> None:
        with self._lock:
            self._run_queue()

    def is_idle(self) -> bool:
        """Whether a copy could start now, rather than wait for a step."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self.refs[-1].array.is_ready()  # type: ignore[attr-defined]
        finally:
            self._lock.release()

    def group_of(self, block_id: int) -> Group:
        return next(group for group in self.groups if block_id < group.ids.stop)

    def bytes_of(self, block_ids: Sequence[int]) -> int:
        return sum(self.group_of(block_id).block_bytes for block_id in block_ids)

    def gather(self, block_ids: np.ndarray, into: Staging) -> Callable[[], Staging]:
        """Starts a copy. The call that it returns waits for it, and needs no turn at the pool."""
        group = self.group_of(block_ids[0])
        block_ids = block_ids - group.ids.start
        if self.in_host_memory:
            for view, layer in zip(self._host_views(group), into.layers, strict=True):
                view.take(block_ids, axis=0, out=layer, mode="clip")  # "raise" would copy twice
            return lambda: into
        padded = _pad_to_power_of_two(block_ids)
        gathered = [_gather(self.refs[i].array, padded, len(group.ids)) for i in group.layers]
        for array in gathered:
            array.copy_to_host_async()

        def finish() -> Staging:
            for array, layer in zip(gathered, into.layers, strict=True):
                rows = np.ascontiguousarray(array)[: len(layer)]
                layer[:] = rows.reshape(len(layer), -1).view(np.uint8)
            return into

        return finish

    def scatter(self, block_ids: np.ndarray, layers: Layers) -> None:
        group = self.group_of(block_ids[0])
        is_filled, self._filled[block_ids] = self._filled[block_ids].all(), True
        block_ids = block_ids - group.ids.start
        if not self.in_host_memory:
            self._donate(partial(self._scatter_on_device, group, block_ids, layers))
            return
        if not self._ever_donated:
            # A buffer from `device_put` may be the caller's own memory, or a read-only mapping.
            self._donate(lambda arrays: (_take_ownership(arrays), None))
        pairs = list(zip(self._host_views(group), layers, strict=True))
        if is_filled:
            _write(block_ids, pairs)
            return
        # A block's first write faults its memory in, which can cost ten times the copy.
        other_half = self._helper.submit(_write, block_ids, pairs[1::2])
        try:
            _write(block_ids, pairs[::2])
        finally:
            other_half.result()

    def _scatter_on_device(
        self, group: Group, block_ids: np.ndarray, layers: Layers, arrays: list[jax.Array]
    ) -> tuple[list[jax.Array], None]:
        padded, successors = _pad_to_power_of_two(block_ids), list(arrays)
        for index, layer in zip(group.layers, layers, strict=True):
            array = arrays[index]
            rows = _pad_to_power_of_two(layer).view(array.dtype)
            successors[index] = _scatter(array, padded, rows, len(group.ids), array.sharding)
        return successors, None

    def _donate[T](self, run: Callable[[list[jax.Array]], tuple[list[jax.Array], T]]) -> T:
        arrays = [ref.take() for ref in self.refs]
        first = arrays[0]
        try:
            arrays, result = run(arrays)
        finally:
            # After a failure these are the old arrays, and a ref refuses one that was consumed.
            for ref, array in zip(self.refs, arrays, strict=True):
                ref.put(array)
        self._ever_donated |= arrays[0] is not first
        return result

    def _run_queue(self) -> None:
        while self._queue:
            operation, future = self._queue.popleft()
            try:
                future.set_result(operation())
            except Exception as error:
                future.set_exception(error)

    def _host_views(self, group: Group) -> Layers:
        """Unlike `np.asarray`, a view over the raw pointer does not defeat the next donation."""
        arrays = [ref.array for ref in self.refs]
        if not self._viewed or any(map(operator.is_not, arrays, self._viewed, strict=True)):
            self._viewed, self._views = [], []
            for array, size in zip(arrays, self.slice_byte_size, strict=True):
                pointer = array.block_until_ready().unsafe_buffer_pointer()
                memory = (ctypes.c_uint8 * array.nbytes).from_address(pointer)
                self._views.append(np.ctypeslib.as_array(memory).reshape(-1, size))
            self._viewed = arrays
        return [self._views[index] for index in group.layers]


def _write(block_ids: np.ndarray, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
    for view, layer in pairs:
        view[block_ids] = layer


def _pad_to_power_of_two(rows: np.ndarray) -> np.ndarray:
    """Repeats the last row, so that few shapes are ever compiled."""
    count = 1 << (len(rows) - 1).bit_length()
    return rows[np.minimum(np.arange(count), len(rows) - 1)]


def _by_block(array: jax.Array, num_blocks: int) -> jax.Array:
    return array if array.ndim > 1 else array.reshape(num_blocks, -1)


@partial(jax.jit, static_argnums=2)
def _gather(array: jax.Array, block_ids: jax.Array, num_blocks: int) -> jax.Array:
    return _by_block(array, num_blocks)[block_ids]


@partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
def _scatter(
    array: jax.Array, block_ids: jax.Array, rows: jax.Array, num_blocks: int, sharding: Any
) -> jax.Array:
    blocks = _by_block(array, num_blocks)
    blocks = blocks.at[block_ids].set(rows.reshape(-1, *blocks.shape[1:]))
    return jax.lax.with_sharding_constraint(blocks.reshape(array.shape), sharding)


@partial(jax.jit, donate_argnums=0)
def _take_ownership(arrays: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.optimization_barrier(arrays)
