import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.runtime import Engine, EngineOptions
from hloserve.runtime.kv import tiers
from hloserve.runtime.kv.disk_tier import DiskTier
from tests.runtime.engines import (
    bits,
    fill_pool,
    one,
    prompt,
    request,
    wait_until,
    wait_until_drained,
)

REQUEST = request(prompt(100), 4)


@pytest.fixture(params=[1, 2], ids=lambda blocks: f"batches-of-{blocks}")
def small_batches(request, monkeypatch, tight_session):
    """A tiny model's blocks would otherwise always fit one batch."""
    size = request.param * sum(tight_session.config.slice_byte_size)
    monkeypatch.setattr(tiers, "READ_BATCH_BYTES", size)
    monkeypatch.setattr(tiers, "WRITE_BATCH_BYTES", size)


def after_restart(session, folder, asked=REQUEST):
    fill_pool(session)
    with Engine(session, EngineOptions(kv_cache_dir=folder)) as engine:
        output = one(engine, asked)
        wait_until_drained(engine)
        return output


def newest_first(folder):
    return sorted(folder.glob("blocks/*"), key=lambda path: -path.stat().st_mtime_ns)


def test_evicted_blocks_return_from_host_memory_with_the_same_bits(tight_session):
    with Engine(tight_session, EngineOptions(kv_host_gib=1)) as engine:
        cold = one(engine, REQUEST)
        for seed in (1, 2):
            one(engine, request(prompt(150, seed), 4))
            warm = one(engine, REQUEST)
            assert (bits([warm]), warm.cached_tokens) == (bits([cold]), 96)
        assert engine.stats().kv_tier_tokens == 2 * 96


def test_host_tier_keeps_to_its_size(tight_session):
    two_blocks = 2 * sum(tight_session.config.slice_byte_size) / 2**30
    with Engine(tight_session, EngineOptions(kv_host_gib=two_blocks)) as engine:
        one(engine, REQUEST)
        one(engine, request(prompt(150, 1), 4))
        assert one(engine, REQUEST).cached_tokens == 2 * engine.config.block_size


def test_tiers_change_no_bit_under_preemption(tight_session, tmp_path):
    requests = [request(prompt(40, seed % 3), 60, seed=seed) for seed in range(8)]
    results = []
    for options in (EngineOptions(), EngineOptions(kv_host_gib=1, kv_cache_dir=tmp_path)):
        with Engine(tight_session, options) as engine:
            results.append([bits(outputs) for outputs in engine.generate(requests)])
            wait_until_drained(engine)
    assert results[0] == results[1]
    assert engine.stats().preemptions and engine.stats().kv_tier_tokens


@pytest.mark.usefixtures("small_batches")
def test_restarted_engine_reads_a_known_prompt_from_private_files(tight_session, tmp_path):
    cold, warm = (after_restart(tight_session, tmp_path) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens, bits([warm])) == (0, 96, bits([cold]))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    salted = request(prompt(100), 4, extras={"cache_salt": "other"})
    assert after_restart(tight_session, tmp_path, salted).cached_tokens == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data + b"\0",
        lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data, other: data.replace(b"block-1", b"block-2"),
        lambda data, other: other,
    ],
    ids=["empty", "short", "long", "flipped", "version", "another-block"],
)
@pytest.mark.usefixtures("small_batches")
def test_damaged_file_is_a_miss_and_is_written_again(tight_session, tmp_path, damage):
    cold = after_restart(tight_session, tmp_path)
    first, *others = newest_first(tmp_path)
    for path in others:
        path.write_bytes(damage(path.read_bytes(), first.read_bytes()))
    warm = after_restart(tight_session, tmp_path)
    assert (warm.cached_tokens, bits([warm])) == (tight_session.config.block_size, bits([cold]))
    assert after_restart(tight_session, tmp_path).cached_tokens == 96


def test_another_model_misses(tmp_path):
    block = np.ones(100, np.uint8)
    DiskTier(tmp_path, 10_000, "one", 100).write(b"key", block, 1)
    assert DiskTier(tmp_path, 10_000, "one", 100).read(b"key", block)
    assert not DiskTier(tmp_path, 10_000, "two", 100).read(b"key", block)


def test_folder_keeps_to_its_cap_by_last_use_and_spares_other_files(tmp_path):
    tier = DiskTier(tmp_path, 20_000, "model", 1000)
    (notes := tmp_path / "blocks" / "notes.txt").write_text("mine")
    os.utime(notes, (0, 0))
    for index in range(60):
        tier.write(b"%d" % index, np.zeros(1000, np.uint8), used_ns=(index + 1) * 10**9)
        tier.touch(b"0", (index + 2) * 10**9)
        assert sum(path.stat().st_size for path in tmp_path.glob("blocks/*.kv")) <= 20_000
    assert [key in tier for key in (b"0", b"1", b"50", b"59")] == [True, False, True, True]
    assert notes.exists()


def test_unusable_folder_is_refused_by_name(tight_session, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HloserveError, match="kv_cache_dir"):
        Engine(tight_session, EngineOptions(kv_cache_dir=tmp_path / "file"))


WRITER = """
import pathlib, sys
from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Engine, EngineOptions, Session
from tests.runtime.engines import prompt, request
session = Session(pathlib.Path(sys.argv[1]), SessionOptions(num_blocks=256, max_num_seqs=17))
engine = Engine(session, EngineOptions(kv_cache_dir=sys.argv[2]))
engine.generate([request(prompt(500, seed), 1) for seed in range(300)])
"""


@pytest.mark.slow
def test_process_killed_while_it_writes_leaves_a_usable_folder(
    tiny_bundle, roomy_session, tmp_path
):
    with subprocess.Popen([sys.executable, "-c", WRITER, tiny_bundle, tmp_path]) as writer:
        try:
            wait_until(lambda: len(list(tmp_path.glob("blocks/*"))) > 40)
        finally:
            writer.kill()
    requests = [request(prompt(500, seed), 2) for seed in range(8)]
    with Engine(roomy_session, EngineOptions(kv_cache_dir=tmp_path)) as engine:
        restored = [outputs[0] for outputs in engine.generate(requests)]
    with Engine(roomy_session) as engine:
        assert bits(restored) == bits(outputs[0] for outputs in engine.generate(requests))
    assert restored[0].cached_tokens > 400
