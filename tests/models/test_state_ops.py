import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.models import State, Window, export, ops, run_eagerly

WEIGHTS = {"table": np.arange(32, dtype=np.float32).reshape(8, 4)}


def model(mix):
    def step(weights, batch, pools):
        x, pool = mix(weights["table"][batch.input_ids], pools[0], batch)
        return ops.select_rows(x, batch.logits_indices), [pool]

    return step


def total(state, x):
    return state + x, state + x


def test_a_recurrence_starts_from_zeros_for_each_request():
    step = model(lambda x, pool, batch: ops.recurrent(total, pool, x, batch))
    prompts = [[1, 2, 3], [7], [0, 5]]
    outputs = run_eagerly(step, WEIGHTS, prompts, kv_shapes=[State((4,))])
    for prompt, sums in zip(prompts, outputs, strict=True):
        np.testing.assert_array_equal(sums, WEIGHTS["table"][prompt].cumsum(axis=0))


def attend(x, pool, batch):
    return ops.paged_attention(*[x[:, None]] * 3, pool, batch, window=9)


@pytest.mark.parametrize(
    ("mix", "cache", "message"),
    [
        (lambda x, p, b: ops.recurrent(total, p, x, b), (1, 4), "put a State in kv_shapes"),
        (lambda x, p, b: ops.recurrent(total, p, x, b), State((1,)), r"state of the shape \(1,\)"),
        (lambda x, p, b: ops.recurrent(total, p, x.T, b), State((4,)), r"must be an array \[T"),
        (lambda x, p, b: ops.recurrent(lambda s, _: s, p, x, b), State((4,)), "must return"),
        (
            lambda x, p, b: ops.recurrent(lambda s, y: (s, y + jnp.sum(x, 0)), p, x, b),
            State((4,)),
            "one request change",
        ),
        (
            lambda x, p, b: ops.recurrent(lambda s, y: (s, y + x[0]), p, x, b),
            State((4,)),
            "one request change",
        ),
        (attend, Window(1, 4, 8), "its pool keeps only 8 tokens"),
        (attend, State(()), "kv_shapes is"),
    ],
)
def test_misuse_is_refused_at_export(tmp_path, tiny_checkpoint, mix, cache, message):
    settings = {"kv_shapes": [cache], "max_model_len": 64, "tokenizer": tiny_checkpoint}
    with pytest.raises(HloserveError, match=message):
        export(model(mix), WEIGHTS, tmp_path / "bundle", **settings)
