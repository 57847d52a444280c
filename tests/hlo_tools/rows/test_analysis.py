"""The analysis, against what really changes when a row does."""

import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import SessionOptions
from hloserve.models import ops
from hloserve.models.exporting import program
from hloserve.runtime import Session
from tests.hlo_tools.rows.zoo import MIXING, ROW_WISE, WEIGHTS, WIDTH, composed, step_around
from tests.plain_program import PlainModel


def is_refused(run_export, function):
    try:
        run_export(step_around(function))
    except HloserveError as error:
        assert "change another's answer" in str(error)
        return True
    return False


def really_mixes(function):
    """Whether a row's result changes with its company, or with its place in it."""
    run, rng = jax.jit(function), np.random.default_rng(0)
    row, results = rng.normal(size=WIDTH), []
    for place in (0, 2, 4) * 4:
        x = rng.normal(size=(5, WIDTH)).astype(np.float32)
        x[place] = row
        results.append(run(WEIGHTS, x)[place])
    return bool(np.ptp(results, axis=0).max() > 1e-3)


@pytest.mark.parametrize("name", MIXING)
def test_each_way_of_mixing_rows_is_refused(run_export, name):
    assert is_refused(run_export, MIXING[name])


@pytest.mark.parametrize(
    "seed",
    [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 2 * len(MIXING)))],
)
def test_a_random_composition_is_refused_if_and_only_if_it_mixes(run_export, seed):
    """The odd seeds take each way of mixing in turn."""
    rng = random.Random(seed)
    functions = rng.sample(list(ROW_WISE.values()), 3)
    if seed % 2:
        functions.insert(rng.randrange(4), list(MIXING.values())[seed // 2])
    function = composed(functions)
    assert is_refused(run_export, function) == really_mixes(function) == bool(seed % 2)


def test_the_refusal_names_the_op_its_line_and_the_way_out(run_export):
    line = inspect.getsourcelines(MIXING["roll"])[1]
    message = rf"slice at .*zoo.py:{line} .*jnp.roll\(x, 1, axis=0\).*ops.paged_attention"
    with pytest.raises(HloserveError, match=message):
        run_export(step_around(MIXING["roll"]))
    with pytest.raises(HloserveError, match=r"slot in the batch.*batch.input_positions"):
        run_export(step_around(MIXING["slot_as_position"]))


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda x, batch: x[batch.logits_indices - 1], "gather"),
        (lambda x, batch: ops.select_rows(x, batch.logits_indices[::-1]), "select_rows"),
        (lambda x, batch: x[batch.logits_indices] * batch.seq_lens.max(), "request's seq_lens"),
    ],
)
def test_other_requests_rows_and_lengths_are_refused(run_export, choose, message):
    with pytest.raises(HloserveError, match=message):
        run_export(lambda w, batch, pools: (choose(w["table"][batch.input_ids], batch), pools))


def test_a_stored_bundle_that_mixes_is_refused_at_start(run_export, monkeypatch):
    monkeypatch.setattr(program, "refuse_mixing", lambda *_, **__: None)
    bundle = run_export(step_around(MIXING["stock_attention"]))
    with pytest.raises(HloserveError, match=r"dot_general at zoo.py:\d+: it pairs|across"):
        Session(bundle, SessionOptions(disable_passes=("lower_to_kernels",)))


@pytest.mark.parametrize("form", ["mlir", "hlo"])
def test_a_foreign_program_that_mixes_is_refused_at_start(tmp_path, form):
    class Leaky(PlainModel):
        def step(self, inputs):
            def attend(_, q, k, v):
                return jax.nn.dot_product_attention(q, k, v, is_causal=True)

            ids, wanted = inputs["input_ids"], inputs["meta"]["logits_indices"]
            logits = self.forward(inputs["w"], ids, inputs["input_positions"], attend, wanted)
            return logits, inputs["state"]

    with pytest.raises(HloserveError, match="change another's answer"):
        Session(Leaky().save(tmp_path, form))


def test_attention_under_a_mask_made_from_query_start_loc_is_served(run_export):
    def step(w, batch, pools):
        x = w["table"][batch.input_ids]
        rows = (jnp.arange(x.shape[0])[:, None] >= batch.query_start_loc[1:]).sum(axis=1)
        weights = jax.nn.softmax(x @ x.T, where=rows[:, None] == rows)
        return ops.select_rows(weights @ x, batch.logits_indices) @ w["table"].T, pools

    with Session(run_export(step), SessionOptions(max_num_batched_tokens=2)) as session:
        assert not session.same_bits


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, positions: ops.embedding(table, positions + 2),
        lambda table, positions: table[positions + 2],
        lambda table, positions: jnp.take(WEIGHTS["table"], positions + 2, axis=0),
    ],
)
def test_a_position_table_shorter_than_the_context_is_refused(run_export, look_up):
    def step(w, batch, pools):
        x = look_up(w["table"], batch.input_positions)
        return ops.select_rows(x, batch.logits_indices), pools

    rows = len(WEIGHTS["table"])
    run_export(step, max_model_len=rows - 2)
    with pytest.raises(
        HloserveError, match=f"row {rows} of a table that has {rows}.*test_analysis"
    ):
        run_export(step, max_model_len=rows - 1)
