"""What the engine's tests share."""

import queue
import threading
import time

import numpy as np

from hloserve.runtime import Request, SamplingParams


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def request(token_ids, max_tokens=8, *, extras=None, **params):
    """A seeded request with log-probabilities, so that any changed bit shows."""
    params = SamplingParams(max_tokens=max_tokens, **{"seed": 1, "logprobs": 2, **params})
    return Request(token_ids, params, **(extras or {}))


def bits(outputs):
    return [(o.token_ids, o.logprobs, o.prompt_logprobs, o.finish_reason) for o in outputs]


def one(engine, request):
    ((output,),) = engine.generate([request])
    return output


def fill_pool(session, byte=0xFF):
    """By default with NaN, so that nothing that an earlier test left there can pass."""
    for group in session.kv_cache.groups:
        layers = [np.full((len(group.ids), size), byte, np.uint8) for size in group.slice_byte_size]
        session.kv_cache.copy_from_host(group.ids, layers).result()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def wait_until_drained(engine):
    def drained():
        stats = engine.stats()
        return not (stats.used_blocks or stats.live_leases or stats.transfers_in_flight)

    wait_until(drained)


class Gate:
    """An `on_output` that holds the engine's thread at the first output until it is opened."""

    def __init__(self):
        self.reached, self._opened = threading.Event(), threading.Event()
        self._outputs = queue.SimpleQueue()

    def __call__(self, output):
        self._outputs.put(output)
        self.reached.set()
        self._opened.wait(30)

    def open(self):
        self._opened.set()

    def last(self):
        while not (output := self._outputs.get(timeout=30)).finish_reason:
            pass
        return output
