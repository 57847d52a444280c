"""Functions of weights and `x[T, 16]` that give `[T, 16]`, as people write them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hloserve.models import ops
from tests.checkpoints import VOCAB_SIZE

WIDTH = 16
_RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: _RANDOM.normal(0, 0.5, shape).astype(np.float32)
    for name, shape in {
        "table": (VOCAB_SIZE, WIDTH),
        "square": (WIDTH, WIDTH),
        "heads": (2, 8, 8),
        "vector": (WIDTH,),
        "window": (1, 1, 3),
    }.items()
}


def slots(x):
    return jnp.arange(x.shape[0])


def heads(x):
    return x.reshape(-1, 2, 8)


def flat(x):
    return x.reshape(-1, WIDTH)


def routed(w, x):
    shares, chosen = lax.top_k(jax.nn.softmax(x), 3)
    return jnp.zeros_like(x).at[slots(x)[:, None], chosen].set(shares)


def stacked(w, x):
    first, second = jnp.split(jnp.tanh(jnp.concatenate([x, 2 * x]) @ w["square"]), 2)
    return first - second


def newton(w, x):
    return lax.fori_loop(0, 3, lambda i, y: (y + (1 + x * x) / y) / 2, jnp.ones_like(x))


ROW_WISE = {
    "arithmetic": lambda w, x: x * w["vector"] / (1 + x * x),
    "gelu": lambda w, x: jax.nn.gelu(x, approximate=False),
    "layer_norm": lambda w, x: jax.nn.standardize(x),
    "softmax": lambda w, x: flat(jax.nn.softmax(heads(x))),
    "halves": lambda w, x: jnp.concatenate([-x[:, 8:], x[:, :8]], axis=1),
    "interleave": lambda w, x: flat(jnp.stack([x[:, 1::2], x[:, ::2]], axis=-1)),
    "pad": lambda w, x: jnp.pad(x[:, 1:-2], ((0, 0), (2, 1))),
    "roll_features": lambda w, x: jnp.flip(jnp.roll(x, 3, axis=1), axis=1),
    "cumsum": lambda w, x: jnp.cumsum(x, axis=1),
    "sort": lambda w, x: jnp.take_along_axis(x, jnp.argsort(x), axis=1),
    "top_k": routed,
    "pick": lambda w, x: x * x[slots(x), x.argmax(axis=1)][:, None],
    "set_column": lambda w, x: x.at[:, 3].set(1.0).at[:, jnp.array([1, 5])].add(x[:, :2]),
    "lookup": lambda w, x: w["square"][x.argmin(axis=1)],
    "lookup_columns": lambda w, x: w["square"][:, x.argmin(axis=1)].T,
    "one_hot": lambda w, x: jax.nn.one_hot(x.argmax(axis=1), WIDTH),
    "matmul": lambda w, x: x @ w["square"],
    "matmul_transposed": lambda w, x: (w["square"] @ x.T).T,
    "matmul_of_heads": lambda w, x: flat(heads(x) @ w["heads"][0]),
    "einsum_by_head": lambda w, x: flat(jnp.einsum("thd,hde->the", heads(x), w["heads"])),
    "einsum_from_weight": lambda w, x: flat(jnp.einsum("hde,thd->the", w["heads"], heads(x))),
    "outer_product": lambda w, x: flat(jnp.einsum("ti,tj->tij", x[:, :4], x[:, 4:8])),
    "computed_weight": lambda w, x: x @ jnp.tanh(w["square"]),
    "marked_norm": lambda w, x: ops.rms_norm(x, 1 + w["vector"], epsilon=1e-6),
    "marked_on_heads": lambda w, x: flat(ops.linear(x.reshape(-1, 8), w["heads"][1])),
    "heads_first": lambda w, x: flat(
        jnp.sin(heads(x).swapaxes(0, 1) @ w["heads"][0]).swapaxes(0, 1)
    ),
    "stacked": stacked,
    "convolve_features": lambda w, x: lax.conv(x[:, None], w["window"], (1,), "SAME")[:, 0],
    "loop": newton,
    "branch": lambda w, x: lax.cond(w["vector"][0] > 0, jnp.sin, jnp.zeros_like, x),
    "checkpoint": lambda w, x: jax.checkpoint(lambda y: jnp.cos(y) * w["vector"])(x),
    "half_precision": lambda w, x: jnp.abs(x.astype(jnp.float16)).astype(jnp.float32),
}
MIXING = {
    "roll": lambda w, x: jnp.roll(x, 1, axis=0),
    "shift": lambda w, x: jnp.pad(x, ((1, 0), (0, 0)))[:-1],
    "flip": lambda w, x: x[::-1],
    "first_row": lambda w, x: x * x[:1],
    "batch_norm": lambda w, x: x - x.mean(axis=0),
    "norm_of_all": lambda w, x: x / jnp.linalg.norm(x),
    "cumsum": lambda w, x: jnp.cumsum(x, axis=0),
    "sort": lambda w, x: jnp.sort(x, axis=0),
    "gram": lambda w, x: jnp.tanh(x @ x.T) @ x,
    "stock_attention": lambda w, x: flat(
        jax.nn.dot_product_attention(*[heads(x)] * 3, is_causal=True)
    ),
    "pairs": lambda w, x: jnp.sin(x[:, None] - x[None]).sum(axis=1),
    "gather_rows": lambda w, x: x[x.argmax(axis=1) % 3],
    "scatter_rows": lambda w, x: x.at[x.argmax(axis=1) % 3].add(x),
    "previous_row": lambda w, x: x * x[slots(x) - 1, x.argmax(axis=1)][:, None],
    "convolve_tokens": lambda w, x: lax.conv(x.T[:, None], w["window"], (1,), "SAME")[:, 0].T,
    "scan": lambda w, x: lax.scan(lambda s, row: (s / 2 + row,) * 2, w["vector"], x)[1],
    "mixing_in_a_loop": lambda w, x: lax.fori_loop(0, 2, lambda i, y: y + y.max(axis=0), x),
    "branch_on_data": lambda w, x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "wrong_reshape": lambda w, x: x.reshape(WIDTH, -1).T,
    "slot_as_position": lambda w, x: jnp.sin(x + slots(x)[:, None]),
    "table_by_slot": lambda w, x: w["table"][slots(x)],
}


def composed(functions):
    def apply(w, x):
        for function in functions:
            x = jnp.tanh(x + function(w, x))
        return x

    return apply


def step_around(function):
    """A step for `kv_shapes=[(2, 8)]` that calls the function before attention."""

    def step(w, batch, pools):
        x = heads(function(w, w["table"][batch.input_ids]))
        mixed, pool = ops.paged_attention(x, x, x, pools[0], batch)
        return flat(x + mixed)[batch.logits_indices] @ w["table"].T, [pool]

    return step
