import contextlib
import json
import random
import socket
import threading

import jax
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.runtime import BufferSpec, DeviceBufferRef, KVCacheManager, TransferError
from hloserve.runtime.kv.lease import Lease, Signer
from hloserve.runtime.kv.transfer import GREETING, parse_address
from tests.runtime.engines import wait_until
from tests.runtime.relay import Relay

SECRET, SLICE = "a shared secret!", 4096
keep = jax.jit(lambda arrays: ([array + 0 for array in arrays], None), donate_argnums=0)


def make_manager(seed, size=SLICE, **options):
    pools = np.random.default_rng(seed).integers(0, 256, (2, 8 * size), np.uint8)
    refs = [DeviceBufferRef(jax.device_put(pool)) for pool in pools]
    return KVCacheManager(refs, BufferSpec(slice_byte_size=size), **{"secret": SECRET, **options})


def contents(manager):
    return np.stack(manager.copy_to_host(range(8)).result(), axis=1)


@pytest.fixture
def producer():
    with make_manager(1, address="127.0.0.1:0") as manager:
        yield manager


@pytest.fixture
def consumer():
    with make_manager(2) as manager:
        yield manager


def refused(consumer, lease, message=None, **options):
    with pytest.raises(TransferError, match=message):
        consumer.start_read(lease, [1], **options).result(30)
    assert not consumer.pinned_blocks


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_pulled_blocks_are_exact_and_their_neighbours_untouched(consumer, host):
    if host == "[::1]" and not has_ipv6():
        pytest.skip("this host has no IPv6 loopback")
    with make_manager(1, address=f"{host}:0") as producer:
        expected = contents(consumer)
        expected[[1, 3]] = contents(producer)[[4, 0]]
        consumer.start_read(json.loads(json.dumps(producer.register_read([4, 0]))), [1, 3]).result()
        np.testing.assert_array_equal(contents(consumer), expected)
        wait_until(lambda: not producer.stats().live_leases)
        assert not producer.pinned_blocks
        assert producer.stats().sent_bytes == consumer.stats().received_bytes == 4 * SLICE
        assert (consumer.stats().done, consumer.stats().in_flight) == (1, 0)


def test_many_batches_arrive_while_both_pools_keep_stepping():
    done = threading.Event()
    with (
        make_manager(1, 1 << 20, address="127.0.0.1:0") as producer,
        make_manager(2, 1 << 20) as consumer,
    ):

        def keep_stepping(manager):
            while not done.is_set():
                manager.step(lambda arrays: jax.block_until_ready(keep(arrays)))

        threads = [threading.Thread(target=keep_stepping, args=(m,)) for m in (producer, consumer)]
        for thread in threads:
            thread.start()
        try:
            consumer.start_read(producer.register_read(range(8)), range(7), skip=1).result(30)
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert np.array_equal(contents(consumer)[:7], contents(producer)[1:])


@pytest.mark.parametrize("address", ["5600", "host:", "::1:80", "host:99999", "0.0.0.0:0"])
def test_address_that_peers_could_not_use_is_refused(address):
    with pytest.raises(HloserveError, match="KV address"):
        make_manager(1, address=address)


def test_address_needs_a_secret():
    with pytest.raises(HloserveError, match="secret"):
        make_manager(1, address="127.0.0.1:0", secret=None)


def test_lease_pins_its_blocks_and_reads_once(producer, consumer):
    lease = producer.register_read([4])
    with pytest.raises(HloserveError, match="pinned"):
        producer.copy_from_host([4], producer.copy_to_host([0]).result())
    consumer.start_read(lease, [1]).result()
    refused(consumer, lease, "expired or been read")
    assert consumer.stats().failed == 1


def test_unread_lease_expires(producer, consumer):
    released = threading.Event()
    producer.register_read([5], lease_s=1000)
    lease = producer.register_read([4], lease_s=0.01, on_release=released.set)
    assert released.wait(30)
    refused(consumer, lease, "expired")
    assert (producer.pinned_blocks, producer.stats().expired_leases) == ({5}, 1)


def test_lease_binds_secret_weights_layout_contents_and_count(producer, consumer):
    lease = producer.register_read([4], contents=b"prompt")
    for other, message in (
        (make_manager(2, secret="another"), "signature"),
        (make_manager(2, fingerprint="other weights"), "other weights"),
        (make_manager(2, size=SLICE * 2), "KV layout"),
    ):
        with other:
            refused(other, lease, message, contents=b"prompt")
    refused(consumer, lease, "another prompt", contents=b"other")
    refused(consumer, lease, "skip is 1", contents=b"prompt", skip=1)
    consumer.start_read(lease, [1], contents=b"prompt").result()


def test_changed_lease_is_refused_without_connecting(producer, consumer):
    lease = producer.register_read([4])
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        elsewhere = f"127.0.0.1:{bystander.getsockname()[1]}"
        for name in lease:
            for value in (None, 2, 1.0, True, -1, 10**400, "", "é", "0" * 999, [], elsewhere):
                refused(consumer, {**lease, name: value}, "malformed|signature")
        for junk in (None, "lease", [], {}, 7):
            refused(consumer, junk, "malformed")
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert producer.stats().live_leases == 1


def test_server_gives_nothing_for_fuzzed_or_replayed_requests(producer, consumer):
    relay = Relay(producer.register_read([4]), SECRET, limit=1)
    relay.resume()
    consumer.start_read(relay.lease, [1]).result(30)
    lease, rng = producer.register_read([4]), random.Random(0)
    known_id = bytes.fromhex(lease["lease_id"])
    messages = [relay.from_reader, known_id + relay.from_reader[16:]]
    messages += [rng.choice([b"", known_id]) + rng.randbytes(rng.randrange(99)) for _ in range(60)]
    for message in messages:
        with socket.create_connection(parse_address(producer.address), 30) as connection:
            assert connection.recv(4096).startswith(GREETING)
            connection.sendall(message)
            with contextlib.suppress(OSError):  # a reset also gives nothing
                connection.shutdown(socket.SHUT_WR)
                assert connection.recv(4096) == b""
    consumer.start_read(lease, [1]).result(30)


def test_reader_takes_nothing_from_a_server_that_lacks_the_secret(producer, consumer):
    before, rng = contents(consumer), random.Random(0)
    fields = producer.register_read([4])
    del fields["signature"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fields["address"] = f"127.0.0.1:{listener.getsockname()[1]}"
        lease = Lease(**fields).to_json(Signer(SECRET.encode()))
        for _ in range(40):
            read = consumer.start_read(lease, [1])
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                connection.sendall(rng.choice([b"", GREETING, GREETING + bytes(16) + b"\1"]))
                connection.sendall(rng.randbytes(rng.choice([0, 10, 40, 3 * SLICE])))
                connection.shutdown(socket.SHUT_WR)
                read.exception(30)
            assert isinstance(read.exception(30), TransferError)
    np.testing.assert_array_equal(contents(consumer), before)


def test_stalled_read_times_out_and_unpins_both_sides(producer, consumer):
    consumer.enable_transfers(SECRET, timeout_s=0.3)
    relay = Relay(producer.register_read([4]), SECRET, limit=100)
    refused(consumer, relay.lease, "timed out")
    relay.cut()
    wait_until(lambda: not producer.pinned_blocks)


def test_transfer_under_way_survives_closing_its_producer(consumer):
    with make_manager(1, address="127.0.0.1:0") as producer:
        expected = contents(producer)[4]
        relay = Relay(producer.register_read([4]), SECRET, limit=100)
        read = consumer.start_read(relay.lease, [1])
        assert relay.stalled.wait(30)
        assert (consumer.pinned_blocks, consumer.stats().in_flight) == ({1}, 1)
    relay.resume()
    read.result(30)
    np.testing.assert_array_equal(contents(consumer)[1], expected)
