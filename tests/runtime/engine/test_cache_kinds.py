"""Windowed and state caches keep their bits through everything that moves or drops them."""

import random
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import SessionConfig, SessionOptions, load_program
from hloserve.models import Latent, State, Window, export, ops
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.sampling.device_sampler import DeviceSampler
from tests.families import write_family
from tests.runtime.engine.test_disaggregation import SECRET, SERVING, with_lease
from tests.runtime.engine.test_disaggregation import export as export_lease
from tests.runtime.engines import (
    bits,
    fill_pool,
    one,
    prompt,
    request,
    wait_until,
    wait_until_drained,
)

NARROW = {"logit_bias": {3: 30, 4: 30}}
CROWD = [
    request(prompt(1), 70, temperature=0),
    request(prompt(64, 1), 40, **NARROW),
    request(prompt(64, 1) + prompt(100, 2), 30),
    request(prompt(150, 3), 24, n=3, **NARROW),
    request(prompt(70, 4), 9, prompt_logprobs=1),
]
LONG = request(prompt(200, 5), 4)
OPTIONS = SessionOptions(max_num_seqs=4, max_num_batched_tokens=30, max_model_len=256)


def step(weights, batch, pools):
    """One layer of each kind."""
    x = ops.embedding(weights["table"], batch.input_ids)
    heads = ops.linear(x, weights["mix"]).reshape(-1, 2, 32)
    near, pools[0] = ops.paged_attention(heads, heads, heads, pools[0], batch)
    far, pools[1] = ops.latent_attention(near, x[:, :32], pools[1], batch, scale=1, value_size=32)
    rates = jax.nn.sigmoid(x[:, :2] + 3)
    read, pools[2] = ops.gated_delta(far, near, heads, rates, rates, pools[2], batch)

    def average(state, x):
        state = state * weights["keep"] + x
        return state, jnp.tanh(state)

    mean, pools[3] = ops.recurrent(average, pools[3], (read + far).reshape(-1, 64), batch)
    x = ops.select_rows(mean + near.reshape(-1, 64), batch.logits_indices)
    return ops.linear(x, weights["table"]), pools


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, tiny_checkpoint):
    folder, rng = tmp_path_factory.mktemp("kinds") / "bundle", np.random.default_rng(0)
    weights = {"table": rng.normal(0, 0.3, (272, 64)), "keep": rng.uniform(0.9, 1, 64)}
    weights["mix"] = rng.normal(0, 0.3, (64, 64))
    caches = [Window(2, 32, 41), Latent(32), State((2, 32, 32)), State((64,))]
    weights = jax.tree.map(np.float32, weights)
    export(step, weights, folder, kv_shapes=caches, max_model_len=512, tokenizer=tiny_checkpoint)
    return folder


@pytest.fixture(scope="module")
def roomy(bundle):
    with Session(bundle, replace(OPTIONS, num_blocks=64)) as session:
        yield session


@pytest.fixture(scope="module")
def tight(bundle):
    """Its steps are as small as `tight_session`'s, so the device sampler compiles once for both."""
    options = replace(OPTIONS, kv_cache_batch_size=1, max_num_batched_tokens=13, role="decode")
    with Session(bundle, options) as session:
        assert list(session.config.pool_sizes.values()) == [8, 5, 4]
        yield session


def engine_of(session, **options):
    return Engine(session, EngineOptions(kv_secret=SECRET, **options))


@pytest.fixture(scope="module")
def alone(roomy):
    assert roomy.same_bits
    with engine_of(roomy, enable_prefix_caching=False, speculative="off") as engine:
        return [bits(engine.generate([each])[0]) for each in (*CROWD, LONG)]


def together(engine):
    results = list(map(bits, engine.generate([*CROWD, LONG])))
    wait_until_drained(engine)
    return results


@pytest.mark.parametrize("speculative", ["off", "ngram", "self"])
def test_a_crowd_hits_and_drafts_change_no_bit(roomy, eager_drafts, alone, speculative):
    fill_pool(roomy)
    with engine_of(roomy, speculative=speculative) as engine:
        assert together(engine) == together(engine) == alone
        assert one(engine, LONG).cached_tokens == 192
        stats = engine.stats()
    assert speculative == "off" or 20 < stats.accepted_draft_tokens < stats.draft_tokens


def test_choices_share_their_prompt_even_with_caching_off(roomy):
    with engine_of(roomy, enable_prefix_caching=False, speculative="off") as engine:
        engine.generate([request(prompt(128), 2, n=3)])
        assert engine.stats().computed_tokens == 128 + 2 * 32 + 3


def test_preemption_and_both_tiers_change_no_bit(tight, eager_drafts, alone, tmp_path):
    for options in ({}, {"kv_host_gib": 1}, {"kv_cache_dir": tmp_path, "speculative": "self"}):
        with engine_of(tight, **options) as engine:
            assert together(engine) == together(engine) == alone
            stats = engine.stats()
        assert stats.preemptions and bool(options) == bool(stats.kv_tier_tokens)


def test_the_step_ahead_loop_changes_no_token(tight, alone):
    with Engine(tight, EngineOptions(kv_secret=SECRET), DeviceSampler(tight)) as engine:
        greedy, *_ = together(engine)
    assert greedy[0][0] == alone[0][0][0]


def test_a_restart_goes_on_from_disk_unless_a_state_is_damaged(tight, alone, tmp_path):
    def restart():
        fill_pool(tight)
        with engine_of(tight, kv_cache_dir=tmp_path) as engine:
            output = one(engine, LONG)
            wait_until_drained(engine)
        assert bits([output]) == alone[-1]
        return output.cached_tokens

    assert [restart(), restart()] == [0, 192]
    state_bytes = tight.kv_cache.groups[-1].block_bytes
    for path in tmp_path.glob("blocks/*"):
        if path.stat().st_size == state_bytes + 32:
            path.write_bytes(path.read_bytes()[:-4] + b"junk")
    assert [restart(), restart()] == [0, 192]


def test_a_lease_carries_every_kind(bundle, tight, alone):
    options = replace(OPTIONS, role="prefill", kv_cache_batch_size=1)
    fill_pool(tight)
    with (
        Session(bundle, options) as session,
        Engine(session, SERVING) as prefill,
        engine_of(tight) as decode,
    ):
        one(decode, request(prompt(200, 5)[:100], 1))  # so that it has a part already
        output = one(decode, with_lease(export_lease(prefill, LONG), LONG))
        assert (bits([output]), output.cached_tokens) == (alone[-1], 192)
        assert decode.stats().kv_received_bytes and not decode.stats().kv_fallbacks
        wait_until_drained(prefill)


def test_random_aborts_leak_no_block_and_no_slot(tight, eager_drafts, tmp_path):
    rng, handles, reasons = random.Random(0), [], set()

    def hear(output):
        reasons.add(output.finish_reason)
        if handles and rng.random() < 0.05:
            rng.choice(handles).abort()

    with engine_of(tight, speculative="self", kv_host_gib=1, kv_cache_dir=tmp_path) as engine:
        handles += engine.submit_all((each, hear) for each in rng.choices(CROWD, k=40))
        wait_until(lambda: not (stats := engine.stats()).running and not stats.waiting)
        wait_until_drained(engine)
    assert reasons == {None, "abort", "length"}


def test_a_draft_model_with_a_state_is_refused_by_name(bundle, roomy_session):
    with pytest.raises(HloserveError, match="draft_model keeps a recurrent state"):
        Engine(roomy_session, EngineOptions(draft_model=bundle))


def test_five_windowed_layers_in_six_hold_five_times_the_context(tmp_path):
    def config(pattern):
        sizes = {"num_hidden_layers": 6, "max_position_embeddings": 1 << 17, "sliding_window": 512}
        text = sizes | {"sliding_window_pattern": pattern}
        program = load_program(write_family(tmp_path / str(pattern), "gemma3_text", **text))
        return SessionConfig.from_program(program, SessionOptions(kv_cache_memory_bytes=20 << 20))

    windowed, full = config(6), config(1)
    assert windowed.cache_kinds == ("windowed",) * 5 + ("paged",)
    assert 0.99 * (20 << 20) < windowed.pool_bytes <= 20 << 20
    assert windowed.max_model_len > 4.99 * full.max_model_len
