import dataclasses
import json
import subprocess
import sys

import pytest

from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Engine, EngineOptions, Session
from tests.runtime.engines import (
    Gate,
    bits,
    fill_pool,
    one,
    prompt,
    request,
    wait_until,
    wait_until_drained,
)
from tests.runtime.relay import Relay

SECRET = "a shared secret!"
SERVING = EngineOptions(kv_secret=SECRET, kv_address="127.0.0.1:0")
REQUEST = request(prompt(100), 10)


@pytest.fixture(scope="module")
def prefill_session(tiny_bundle):
    with Session(tiny_bundle, SessionOptions(role="prefill", num_blocks=4)) as session:
        yield session


@pytest.fixture(scope="module")
def decode_session(tiny_bundle):
    with Session(tiny_bundle, SessionOptions(role="decode", num_blocks=8)) as session:
        yield session


@pytest.fixture
def prefill(prefill_session):
    with Engine(prefill_session, SERVING) as engine:
        yield engine
        wait_until_drained(engine)


@pytest.fixture
def decode(decode_session):
    fill_pool(decode_session)
    with Engine(decode_session, EngineOptions(kv_secret=SECRET)) as engine:
        yield engine
        wait_until_drained(engine)


@pytest.fixture
def expected(roomy_session):
    with Engine(roomy_session) as engine:
        yield lambda request: bits(engine.generate([request])[0])


def export(prefill, original=REQUEST):
    params = dataclasses.replace(original.params, max_tokens=1)
    outputs = prefill.generate([dataclasses.replace(original, params=params, export_kv=True)])[0]
    return json.loads(json.dumps(outputs[0].kv_lease))


def with_lease(lease, original=REQUEST):
    return dataclasses.replace(original, kv_lease=lease)


@pytest.mark.parametrize("length", [1, 32, 33, 64, 65, 100])
def test_decode_computes_at_most_one_block_and_gives_the_same_bits(
    prefill, decode, expected, length
):
    original = request(prompt(length), 10)
    output = one(decode, with_lease(export(prefill, original), original))
    assert bits([output]) == expected(original)
    stats = decode.stats()
    rejected = stats.draft_tokens - stats.accepted_draft_tokens
    assert stats.computed_tokens - 9 - rejected <= decode.config.block_size
    assert not stats.kv_fallbacks


def test_decode_pulls_only_what_it_lacks_and_still_ends_the_lease(prefill, decode, expected):
    one(decode, request(prompt(100)[:65], 1))
    start = decode.stats().kv_received_bytes
    original = request(prompt(100), 10, n=2)
    for _ in range(2):
        (outputs,) = decode.generate([with_lease(export(prefill, original), original)])
        assert bits(outputs) == expected(original)
        wait_until_drained(prefill)
    blocks = (decode.stats().kv_received_bytes - start) / sum(decode.config.slice_byte_size)
    assert blocks * decode.config.block_size == 96 - 64
    assert not decode.stats().kv_fallbacks


def test_scoring_on_the_decode_worker_sees_the_whole_prompt(prefill, decode, expected):
    original = request(prompt(100), 2, prompt_logprobs=1)
    output = one(decode, with_lease(export(prefill, original), original))
    assert bits([output]) == expected(original)


def test_forged_misused_and_replayed_leases_fall_back(prefill, decode, expected):
    lease = export(prefill)
    attempts = [
        with_lease({**lease, "signature": "0" * 64}, request(prompt(100, 1))),
        with_lease("junk", request(prompt(100, 2))),
        with_lease(lease, request(prompt(100, 3))),
        dataclasses.replace(REQUEST, kv_lease=lease, cache_salt="another"),
        with_lease(lease),  # the one right use
        request(prompt(250, 4), 1),  # evicts it
        with_lease(lease),
    ]
    for attempt in attempts:
        assert bits([one(decode, attempt)]) == expected(with_lease(None, attempt))
    assert decode.stats().kv_fallbacks == 5


def test_expired_lease_frees_its_blocks_and_is_refused_after_their_reuse(
    prefill_session, decode, expected
):
    with Engine(prefill_session, dataclasses.replace(SERVING, kv_lease_s=0.05)) as prefill:
        lease = export(prefill)
        one(prefill, request(prompt(120, 1), 1))  # needs the leased blocks, so it waits for them
        assert prefill.stats().live_leases == 0
        assert bits([one(decode, with_lease(lease))]) == expected(REQUEST)
    assert decode.stats().kv_fallbacks == 1


def test_transfer_cut_in_the_middle_falls_back(prefill, decode, expected):
    relay = Relay(export(prefill), SECRET, limit=500)
    relay.cut()
    assert bits([one(decode, with_lease(relay.lease))]) == expected(REQUEST)
    assert decode.stats().kv_fallbacks == 1


def test_abort_in_mid_transfer_keeps_the_blocks_until_it_ends(prefill, decode, expected):
    relay, gate = Relay(export(prefill), SECRET, limit=500), Gate()
    gate.open()
    handle = decode.submit(with_lease(relay.lease), gate)
    assert relay.stalled.wait(30)
    handle.abort()
    assert gate.last().finish_reason == "abort"
    assert decode.stats().used_blocks == 96 // decode.config.block_size

    other, gate = request(prompt(100, 1), 20), Gate()
    decode.submit(other, gate)
    assert gate.reached.wait(30)
    relay.resume()  # the bytes land while the other request holds blocks
    wait_until(lambda: not decode.stats().transfers_in_flight)
    gate.open()
    assert gate.last().logprobs[-1] == expected(other)[0][1][-1]


PREFILL_WORKER = """
import json, pathlib, sys
from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Engine, Session
from tests.runtime.engine.test_disaggregation import SERVING, export
session = Session(pathlib.Path(sys.argv[1]), SessionOptions(role="prefill", num_blocks=4))
engine = Engine(session, SERVING)
whole, stuck = export(engine), export(engine)
print(json.dumps(whole), flush=True)
input()
# This step never ends, so a transfer is granted but cannot finish.
session.kv_cache.step(lambda arrays: (print(json.dumps(stuck), flush=True), input()))
"""


@pytest.mark.slow
def test_prefill_process_killed_in_mid_transfer_falls_back(tiny_bundle, decode, expected):
    command = [sys.executable, "-c", PREFILL_WORKER, str(tiny_bundle)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as worker:
        try:
            output = one(decode, with_lease(json.loads(worker.stdout.readline())))
            assert (bits([output]), output.cached_tokens) == (expected(REQUEST), 96)
            one(decode, request(prompt(250, 4), 1))  # evicts it
            print(file=worker.stdin, flush=True)
            relay, gate = Relay(json.loads(worker.stdout.readline()), SECRET, limit=33), Gate()
            gate.open()
            decode.submit(with_lease(relay.lease), gate)
            assert relay.stalled.wait(30)
            relay.resume()
        finally:
            worker.kill()
    assert gate.last().logprobs[-1] == output.logprobs[-1]
    assert decode.stats().kv_fallbacks == 1
