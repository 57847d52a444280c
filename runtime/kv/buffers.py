"""Who owns a device buffer, and how the buffer divides into blocks."""

from dataclasses import dataclass

import jax

from hloserve.common.errors import HloserveError


class DeviceBufferRef:
    """The single owner of a device buffer, which follows it through every donation."""

    def __init__(self, array: jax.Array) -> None:
        if not isinstance(array, jax.Array):
            raise HloserveError(
                f"a DeviceBufferRef needs a jax.Array, not {type(array).__name__}; "
                "use jax.device_put"
            )
        self._array: jax.Array | None = array
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes

    @property
    def array(self) -> jax.Array:
        """The current buffer. The next donation deletes it, so do not keep it."""
        array = self._array
        if array is None or array.is_deleted():
            raise RuntimeError("this buffer was donated, and its successor has not been put back")
        return array

    def take(self) -> jax.Array:
        """Gives the buffer up for donation. The ref is unusable until `put`."""
        array, self._array = self.array, None
        return array

    def put(self, successor: jax.Array) -> None:
        if (successor.shape, successor.dtype) != (self.shape, self.dtype):
            raise HloserveError(
                f"the successor is {successor.dtype}{list(successor.shape)}, but the buffer was "
                f"{self.dtype}{list(self.shape)}; a step must keep each buffer's type"
            )
        self._array = successor


@dataclass(frozen=True)
class BufferSpec:
    """What a buffer's shape does not say. A flat 1-D buffer needs `slice_byte_size`."""

    slice_byte_size: int | None = None  # the bytes of one block in one layer

    def __post_init__(self) -> None:
        size = self.slice_byte_size
        if size is not None and (type(size) is not int or size < 1):
            raise HloserveError(
                f"slice_byte_size is {size!r}; it must be a whole number, at least 1"
            )

    def resolve(self, ref: DeviceBufferRef) -> int:
        """Returns the bytes of one block of `ref`."""
        size, name = self.slice_byte_size, f"{ref.dtype}{list(ref.shape)}"
        if not ref.shape or not ref.nbytes:
            raise HloserveError(f"the buffer {name} holds no blocks; give it a block axis")
        if len(ref.shape) > 1:
            shaped = ref.nbytes // ref.shape[0]
            if size not in (None, shaped):
                raise HloserveError(
                    f"slice_byte_size is {size:,}, but a block of the buffer {name} has "
                    f"{shaped:,} bytes; leave slice_byte_size out"
                )
            return shaped
        if size is None:
            raise HloserveError(
                f"the flat buffer {name} has no block axis; give BufferSpec(slice_byte_size=...)"
            )
        if ref.nbytes % size or size % ref.dtype.itemsize:
            raise HloserveError(
                f"slice_byte_size is {size:,}; it must be a whole number of elements, and divide "
                f"the {ref.nbytes:,} bytes of the buffer {name}"
            )
        return size
