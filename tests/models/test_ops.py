"""The references, against float64 NumPy written the slow and obvious way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.models import Batch, ops

T, R, P, BLOCK, NUM_BLOCKS, HEADS, KV_HEADS, DIM = 70, 5, 20, 16, 101, 6, 2, 10


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


def random_step(random):
    """Returns a padded batch, and a pool that is NaN wherever nothing was written."""
    count = random.integers(1, R + 1)
    new = np.sort([random.choice([1, random.integers(1, T // count + 1)]) for _ in range(count)])
    old = random.integers(0, P * BLOCK - new + 1) * random.integers(0, 3, count).astype(bool)
    tables, seq_lens = np.zeros((R, P), np.int32), np.zeros(R, np.int32)
    pool = np.full((NUM_BLOCKS, BLOCK, 2, KV_HEADS, DIM), np.nan, np.float16)
    free = iter(random.permutation(NUM_BLOCKS))
    for row in range(count):
        seq_lens[row] = old[row] + new[row]
        for entry in range(-(-seq_lens[row] // BLOCK)):
            tables[row, entry] = next(free)
        held = np.arange(old[row])
        pool[tables[row, held // BLOCK], held % BLOCK] = normal(random, len(held), 2, KV_HEADS, DIM)
    starts = np.pad(np.cumsum([0, *new]), (0, R - count), "edge").astype(np.int32)
    distribution = np.array([(new == 1).sum(), (new == 1).sum(), count], np.int32)
    return Batch(None, None, starts, seq_lens, tables, distribution, None), pool


def slow_attention(q, k, v, pool, batch, window):
    pool, output = pool.copy(), np.zeros(q.shape)
    for row in range(batch.request_distribution[2]):
        start, end = batch.query_start_loc[row : row + 2]
        for slot in range(start, end):
            position = batch.seq_lens[row] - (end - slot)
            seen = np.arange(position + 1)[-window:]
            where = batch.block_tables[row, seen // BLOCK], seen % BLOCK
            pool[where[0][-1], where[1][-1]] = k[slot], v[slot]
            for head in range(HEADS):
                kv = pool[where][:, :, head // (HEADS // KV_HEADS)].astype(np.float64)
                output[slot, head] = softmax(kv[:, 0] @ q[slot, head] / DIM**0.5) @ kv[:, 1]
    return output, pool


@pytest.mark.parametrize("window", [0, 1, 37])
def test_attention_is_right_on_ragged_batches_beside_nan(window):
    for seed in range(12):
        random = np.random.default_rng(seed)
        batch, pool = random_step(random)
        q, k, v = (normal(random, T, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
        for array in (q, k, v):
            array[batch.query_start_loc[-1] :] = np.nan
        output, updated = ops.paged_attention(q, k, v, pool, batch, window=window)
        expected, expected_pool = slow_attention(q, k, v, pool, batch, window)
        np.testing.assert_allclose(output, expected, atol=1e-5)
        np.testing.assert_array_equal(updated, expected_pool)


def test_stored_kv_saturates():
    batch, pool = random_step(np.random.default_rng(0))
    huge = np.full((T, KV_HEADS, DIM), 1e9, np.float32)
    q = np.zeros((T, HEADS, DIM), np.float32)
    output, updated = ops.paged_attention(q, huge, -huge, pool, batch)
    assert (np.nanmin(updated), np.nanmax(updated)) == (-65504, 65504)
    assert np.isfinite(output).all()


def test_attention_memory_follows_neither_the_pool_nor_the_block_table():
    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    rows = [array(jnp.int32, *shape) for shape in [(65,), (64,), (64, 1280), (3,)]]
    q, k = array(jnp.float32, 512, 16, 128), array(jnp.float32, 512, 8, 128)
    pool = array(jnp.float16, 8192, 32, 2, 8, 128)  # 1 GiB
    lowered = jax.jit(ops.paged_attention, donate_argnums=3).lower(
        q, k, k, pool, Batch(None, None, *rows, None)
    )
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == 1 << 30
    assert memory.temp_size_in_bytes < 32 << 20


@pytest.mark.parametrize("normalize", [False, True])
def test_experts_mix_the_best_and_give_ties_to_the_lower_index(normalize):
    random = np.random.default_rng(0)
    x, logits = normal(random, 9, 5), random.integers(0, 3, (9, 7)).astype(np.float32)
    gate, up, down = normal(random, 7, 3, 5), normal(random, 7, 3, 5), normal(random, 7, 5, 3)
    logits[:, 6], down[6] = -1, np.nan  # never chosen, so never felt
    expected = np.zeros(x.shape)
    for token, row in enumerate(x.astype(np.float64)):
        best = sorted(range(7), key=lambda expert: -logits[token, expert])[:3]
        shares = softmax(logits[token, best]) if normalize else softmax(logits[token])[best]
        for expert, share in zip(best, shares, strict=True):
            gated = gate[expert] @ row
            hidden = gated / (1 + np.exp(-gated)) * (up[expert] @ row)
            expected[token] += share * down[expert] @ hidden
    output = ops.experts(x, logits, gate, up, down, top_k=3, normalize=normalize)
    np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_linear_keeps_activations_in_float32_whatever_the_weights(dtype):
    random = np.random.default_rng(0)
    x = normal(random, 3, 33)
    weight, bias = normal(random, 7, 33).astype(dtype), normal(random, 7).astype(dtype)
    expected = x @ weight.astype(np.float64).T + bias.astype(np.float64)
    np.testing.assert_allclose(jax.jit(ops.linear)(x, weight, bias), expected, atol=1e-5)


def test_rotary_multiplies_pairs_by_a_complex_phase():
    random = np.random.default_rng(0)
    x, positions, frequencies = normal(random, 3, 2, 6), np.int32([0, 5, 90]), [1.0, 0.25, 0.01]
    phases = 1.5 * np.exp(1j * np.outer(positions, frequencies))[:, None]
    turned = (x[..., :3] + 1j * x[..., 3:]) * phases
    output = ops.rotary(x, ops.rotary_table(positions, frequencies, scale=1.5))
    np.testing.assert_allclose(output, np.dstack([turned.real, turned.imag]), atol=1e-5)


X = np.zeros((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.linear(X, X.T), r"linear: weight is float32\[4, 2\], .* \[N, K=4\]"),
        (lambda: ops.linear(X.astype(np.float16), X), "x is float16"),
        (lambda: ops.rms_norm(X, X[0, :1], epsilon=0), r"\[D=4\]"),
        (lambda: ops.gated_activation(X, X, activation="relu"), "'relu'; choose one of silu"),
    ],
)
def test_operands_that_a_kernel_would_misread_are_refused(call, message):
    with pytest.raises(HloserveError, match=message):
        call()
