import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.runtime import BufferSpec, DeviceBufferRef, KVCacheManager

add_one = jax.jit(lambda arrays: ([array + 1 for array in arrays], None), donate_argnums=0)


def random_bytes(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def refs_of(*arrays):
    return [DeviceBufferRef(jax.device_put(array.copy())) for array in arrays]


@pytest.mark.parametrize("in_host_memory", [True, False], ids=["views", "gather-and-scatter"])
@pytest.mark.parametrize(
    ("dtype", "shapes", "spec"),
    [
        (np.uint8, [(8 * 96,)], BufferSpec(96)),
        (np.int32, [(8 * 24,)] * 2, BufferSpec(96)),
        (np.uint16, [(8, 4, 2, 6), (8, 4, 2, 3)], None),
    ],
)
def test_copies_are_exact_and_leave_neighbours_alone(dtype, shapes, spec, in_host_memory):
    before = [random_bytes((8, np.prod(shape) // 8 * dtype().itemsize)) for shape in shapes]
    arrays = [raw.view(dtype).reshape(shape) for raw, shape in zip(before, shapes, strict=True)]
    with KVCacheManager(refs := refs_of(*arrays), spec) as manager:
        manager._pool.in_host_memory = in_host_memory  # false is what an accelerator runs
        manager.copy_from_host([1, 7, 2], manager.copy_to_host([4, 0, 4]).result()).result()
    for ref, raw in zip(refs, before, strict=True):
        raw[[1, 7, 2]] = raw[[4, 0, 4]]
        assert np.asarray(ref.array).tobytes() == raw.tobytes()


def test_every_bf16_bit_pattern_survives_and_the_pool_stays_in_place():
    ref = DeviceBufferRef(jnp.zeros((2, 65536), jnp.bfloat16))
    pointer = ref.array.unsafe_buffer_pointer()
    patterns = np.arange(65536, dtype=np.uint16).view(np.uint8)[None]
    with KVCacheManager([ref]) as manager:
        manager.copy_from_host([1], [patterns])
        (layer,) = manager.copy_to_host([1]).result()
        assert layer.tobytes() == patterns.tobytes()
        manager.step(add_one)
    assert ref.array.unsafe_buffer_pointer() == pointer


@pytest.mark.parametrize(
    ("array", "size", "message"),
    [
        (np.zeros(64, np.uint8), None, "slice_byte_size"),
        (np.zeros(64, np.uint8), 24, "slice_byte_size is 24.*divide"),
        (np.zeros(64, np.float32), 2, "slice_byte_size is 2.*elements"),
        (np.zeros(64, np.uint8), 0, "slice_byte_size is 0"),
        (np.zeros((4, 16), np.uint8), 8, "slice_byte_size is 8.*has 16"),
    ],
)
def test_missing_or_wrong_slice_size_is_refused(array, size, message):
    with pytest.raises(ValueError, match=message):
        KVCacheManager(refs_of(array), BufferSpec(size))


@pytest.mark.parametrize(("num_buffers", "groups"), [(0, None), (1, [0, 1]), (2, [0])])
def test_each_buffer_needs_one_group(num_buffers, groups):
    with pytest.raises(HloserveError, match="one of `groups` for each"):
        KVCacheManager(refs_of(*np.zeros((num_buffers, 4, 16), np.uint8)), groups=groups)


def test_bad_blocks_and_layers_are_refused():
    with KVCacheManager(refs_of(np.zeros((4, 16), np.uint8))) as manager:
        for block in (-1, 4, 1.0):
            with pytest.raises(HloserveError, match="block id"):
                manager.copy_to_host([0, block])
        with pytest.raises(HloserveError, match="twice"):
            manager.copy_from_host([1, 1], [random_bytes((2, 16))])
        with pytest.raises(HloserveError, match=r"must be.*uint8\[1, 16\]"):
            manager.copy_from_host([1], [random_bytes((1, 8))])
    with pytest.raises(HloserveError, match="closed"):
        manager.copy_to_host([0])


def test_stale_use_of_a_donated_buffer_is_an_error():
    (ref,) = refs_of(np.zeros((4, 16), np.uint8))
    old = ref.take()
    with pytest.raises(RuntimeError, match="donated"):
        ref.take()
    ref.put(old)
    old.delete()
    with pytest.raises(RuntimeError, match="donated"):
        KVCacheManager([ref])


def test_step_that_fails_before_donating_leaves_the_pool_usable():
    with KVCacheManager(refs_of(np.ones((4, 16), np.uint8))) as manager:
        with pytest.raises(ZeroDivisionError):
            manager.step(lambda arrays: 1 / 0)
        assert manager.copy_to_host([3]).result()[0].all()


def test_write_never_reaches_memory_that_the_caller_still_holds():
    ref = DeviceBufferRef(jnp.zeros((4, 64), jnp.uint8))
    snapshot = np.asarray(ref.array)
    with KVCacheManager([ref]) as manager:
        manager.copy_from_host([0], [np.ones((1, 64), np.uint8)]).result()
    assert np.asarray(ref.array)[0].all()
    assert not snapshot.any()


def test_copy_sees_the_pool_as_it_was_when_asked_for():
    with KVCacheManager(refs_of(np.zeros((4, 4096), np.uint8))) as manager:
        copies = []
        for _ in range(100):
            copies.append(manager.copy_to_host([2]))
            manager.step(add_one)
    assert [set(copy.result()[0][0]) for copy in copies] == [{step} for step in range(100)]


@pytest.mark.parametrize("close", [True, False])
def test_copy_outlives_its_manager_and_every_reference(close):
    manager = KVCacheManager(refs_of(expected := random_bytes((4, 1 << 18))))
    stepping, resume = threading.Event(), threading.Event()

    def slow_step(arrays):
        stepping.set()
        resume.wait(30)
        return add_one(arrays)

    threading.Thread(target=manager.step, args=(slow_step,)).start()
    stepping.wait(30)
    copy = manager.copy_to_host([3, 1])
    if close:
        threading.Thread(target=manager.close).start()
    del manager
    gc.collect()
    assert not copy.done()
    resume.set()
    np.testing.assert_array_equal(copy.result(30)[0], expected[[3, 1]] + 1)


def pull_between_sharded_pools():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ["heads"])
    sharding = jax.NamedSharding(mesh, jax.P(None, None, "heads"))
    pool = np.arange(8 * 4 * 6, dtype=np.float16).reshape(8, 4, 6)
    full, empty = (DeviceBufferRef(jax.device_put(array, sharding)) for array in (pool, pool * 0))
    with (
        KVCacheManager([full], address="127.0.0.1:0", secret="s") as producer,
        KVCacheManager([empty], secret="s") as consumer,
    ):
        consumer.start_read(producer.register_read([4, 0, 5]), [1, 3, 2]).result()
    return pool, np.asarray(empty.array), empty.array.sharding == sharding


@pytest.mark.slow
def test_blocks_move_between_sharded_pools(on_devices):
    source, target, is_still_sharded = on_devices(pull_between_sharded_pools)
    expected = source * 0
    expected[[1, 3, 2]] = source[[4, 0, 5]]
    np.testing.assert_array_equal(target, expected)
    assert is_still_sharded
