"""A pull between two processes over loopback, against a bare socket copy of the same bytes."""

import argparse
import multiprocessing
import socket
import statistics
import time
from multiprocessing.connection import Connection

import jax.numpy as jnp
import numpy as np

from hloserve.runtime import DeviceBufferRef, KVCacheManager

SECRET = "only for this benchmark"
LAYERS, BLOCK_SHAPE = 28, (16, 2, 8, 128)  # Qwen3-0.6B's


def make_manager(num_blocks: int, fill: int, address: str | None = None) -> KVCacheManager:
    shape = (num_blocks, *BLOCK_SHAPE)
    refs = [DeviceBufferRef(jnp.full(shape, fill, jnp.float16)) for _ in range(LAYERS)]
    return KVCacheManager(refs, address=address, secret=SECRET)


def produce(control: Connection, num_blocks: int) -> None:
    with (
        make_manager(num_blocks, 1, "127.0.0.1:0") as manager,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        payload = np.ones(num_blocks * sum(manager.slice_byte_size), np.uint8)
        while control.recv():
            block_ids = np.random.default_rng(0).permutation(num_blocks)
            control.send((manager.register_read(block_ids), listener.getsockname()))
            with listener.accept()[0] as connection:
                connection.sendall(payload.data)


def receive_bare(address: tuple[str, int], into: np.ndarray) -> None:
    with socket.create_connection(address) as connection:
        view = into.data
        while view:
            view = view[connection.recv_into(view) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    num_blocks = arguments.tokens // BLOCK_SHAPE[0]
    context = multiprocessing.get_context("spawn")
    control, far_end = context.Pipe()
    producer = context.Process(target=produce, args=(far_end, num_blocks), daemon=True)
    producer.start()
    pull_s, bare_s = [], []
    with make_manager(num_blocks, 0) as manager:
        target = np.ones(num_blocks * sum(manager.slice_byte_size), np.uint8)
        for _ in range(arguments.rounds + 1):
            control.send(True)
            lease, address = control.recv()
            start = time.perf_counter()
            manager.start_read(lease, range(num_blocks)).result()
            middle = time.perf_counter()
            receive_bare(address, target)
            pull_s.append(middle - start)
            bare_s.append(time.perf_counter() - middle)
        layers = manager.copy_to_host(range(num_blocks)).result()
        assert all((layer.view(np.float16) == 1).all() for layer in layers)
    control.send(False)
    producer.join()
    pull, bare = (target.nbytes / statistics.median(s[1:]) / 1e9 for s in (pull_s, bare_s))
    print(f"{target.nbytes / 1e6:.0f} MB: pull {pull:.2f} GB/s, bare socket {bare:.2f} GB/s")
    print(f"ratio {pull / bare:.2f}")


if __name__ == "__main__":
    main()
