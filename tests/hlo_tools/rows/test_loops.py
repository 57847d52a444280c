"""Plain JAX between the kernels keeps its values and its bits."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from examples import new_architecture
from hloserve import LLM, HloserveError, SamplingParams
from hloserve.cli import inspect_command
from hloserve.hlo_tools import SessionOptions
from hloserve.models import ops, run_eagerly
from hloserve.models.exporting import program
from hloserve.models.flax_nnx import nnx
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.execution.batch import BatchRow
from tests.checkpoints import VOCAB_SIZE
from tests.hlo_tools.rows.zoo import ROW_WISE, WEIGHTS, WIDTH, composed, step_around
from tests.runtime.engine.test_same_bits import CROWD, together
from tests.runtime.engines import bits, prompt
from tests.test_docs import blocks

ROOMY = SessionOptions(num_blocks=64, max_num_batched_tokens=64, max_num_seqs=17)
TIGHT = SessionOptions(num_blocks=5, max_num_batched_tokens=13, max_num_seqs=4, threads=1)


def inspected(bundle, capsys):
    inspect_command.run(bundle, ROOMY, as_json=True, dump=None)
    return json.loads(capsys.readouterr().out)


def check_crowd(bundle):
    with Session(bundle, ROOMY) as session:
        assert session.same_bits
        with Engine(session, EngineOptions(enable_prefix_caching=False)) as engine:
            alone = [bits(engine.generate([each])[0]) for each in CROWD]
        with Engine(session, EngineOptions(speculative="ngram")) as engine:
            assert together(engine) == alone
    untimed = EngineOptions(speculative="off")  # drafts follow the clock, and move preemptions
    with Session(bundle, TIGHT) as session, Engine(session, untimed) as engine:
        assert together(engine) == alone
        assert engine.stats().preemptions


def check_values_and_bits(bundle, step, weights):
    tokens = prompt(40)
    (expected,) = run_eagerly(jax.jit(step), weights, [tokens], kv_shapes=[(2, 8)])
    with Session(bundle, ROOMY) as session:
        assert session.same_bits
        whole = np.array(session.run([BatchRow(tokens, 0, [0, 1], 40)]))[:40]
        np.testing.assert_allclose(whole, expected, atol=5e-3)
        for count in (1, 7, 33):
            rows = [BatchRow([9], 0, [2], 1), BatchRow(tokens[:count], 0, [3, 4], count)]
            np.testing.assert_array_equal(np.array(session.run(rows))[1 : 1 + count], whole[:count])


def test_every_row_wise_op_keeps_its_values_and_its_bits(run_export):
    step = step_around(lambda w, x: sum(each(w, x) for each in ROW_WISE.values()) / 8)
    check_values_and_bits(run_export(step), step, WEIGHTS)


def test_flaxs_stock_layers_keep_their_values_and_their_bits(run_export):
    rngs = nnx.Rngs(0)
    layers = [
        nnx.LayerNorm(WIDTH, rngs=rngs),
        nnx.Linear(WIDTH, WIDTH, rngs=rngs),
        nnx.GroupNorm(WIDTH, num_groups=2, rngs=rngs),
        nnx.LinearGeneral(WIDTH, (2, 8), rngs=rngs),
        nnx.RMSNorm(8, rngs=rngs),
        nnx.Einsum("thd,hde->te", (2, 8, WIDTH), (WIDTH,), rngs=rngs),
        nnx.BatchNorm(WIDTH, use_running_average=True, rngs=rngs),
        nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs),
    ]
    weights = {"table": WEIGHTS["table"], "layers": nnx.Sequential(*layers)}
    step = step_around(lambda w, x: w["layers"](x))
    check_values_and_bits(run_export(step, weights), step, weights)


def test_the_example_passes_the_crowd_test(run_export):
    kv_shapes = [(1, new_architecture.HEAD_DIM)] * new_architecture.LAYERS
    weights = new_architecture.random_weights(VOCAB_SIZE)
    check_crowd(run_export(new_architecture.step, weights, kv_shapes))


@pytest.mark.slow
def test_the_manuals_examples_pass_the_crowd_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my-bundle", "my-nnx-bundle"):
        (example,) = (code for code in blocks("docs/own-model.md", "python") if f'"{name}"' in code)
        exec(example, {})
        check_crowd(tmp_path / name)


@pytest.mark.slow
def test_a_chain_of_every_row_wise_op_in_bf16_passes_the_crowd_test(run_export):
    def narrow(w, x):
        y = x.astype(jnp.bfloat16)
        return (y * (y @ w["square"].astype(jnp.bfloat16)) + y).astype(jnp.float32)

    check_crowd(run_export(step_around(composed([*ROW_WISE.values(), narrow]))))


def test_a_step_of_one_token_has_the_same_bits(run_export):
    bundle, results = run_export(step_around(ROW_WISE["layer_norm"])), []
    for tokens in (1, 8):
        with Session(bundle, SessionOptions(max_num_batched_tokens=tokens)) as session:
            results.append(np.array(session.run([BatchRow([7], 0, [0], 1)]))[0])
    np.testing.assert_array_equal(*results)


def test_inspect_shows_each_region_with_its_lines(run_export, capsys):
    bundle = run_export(step_around(composed([ROW_WISE["top_k"], ROW_WISE["einsum_by_head"]])))
    report = inspected(bundle, capsys)
    assert (report["same_bits"], report["plain_ops"], report["warnings"]) == (True, [], [])
    (region,) = (each for each in report["regions"] if "top_k" in each["ops"])
    assert all(re.fullmatch(r"zoo\.py:\d+", source) for source in region["sources"])
    recognized = next(each for each in report["passes"] if each["name"] == "recognize_ops")
    assert recognized["changes"]["plain dot_general ops given kernels"] == 2
    inspect_command.run(bundle, ROOMY, as_json=False, dump=None)
    assert region["sources"][0] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda w, x: lax.map(jnp.sort, x), "dynamic_slice", "one at a time"),
        (
            lambda w, x: (x @ jnp.tile(w["square"], (1, 2048)))[:, :WIDTH],
            "dot_general",
            "pass it as a parameter",
        ),
    ],
)
def test_inspect_says_why_an_op_is_left_on_the_whole_batch(
    run_export, capsys, function, op, reason
):
    report = inspected(run_export(step_around(function)), capsys)
    cause, *others = report["plain_ops"]
    assert report["same_bits"] is False and others
    assert cause["op"] == op and reason in cause["reason"]
    assert cause["source"] == f"test_loops.py:{function.__code__.co_firstlineno}"


def test_a_position_past_a_stored_bundles_table_fails_only_its_request(run_export, monkeypatch):
    def step(w, batch, pools):
        x = ops.embedding(w["square"], batch.input_positions)
        return ops.linear(ops.select_rows(x, batch.logits_indices), w["table"]), pools

    monkeypatch.setattr(program, "refuse_short_tables", lambda *_: None)
    with LLM(run_export(step), max_num_batched_tokens=32) as llm:
        params = SamplingParams(max_tokens=4, ignore_eos=True)
        with pytest.raises(HloserveError, match="not finite"):
            llm.generate([1] * WIDTH, params)
        assert llm.generate([1], params)[0].finish_reason == "length"
