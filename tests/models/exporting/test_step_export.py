import runpy
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from examples import new_architecture
from hloserve.common.errors import HloserveError
from hloserve.models import export, ops, run_eagerly
from hloserve.models.flax_nnx import nnx
from hloserve.runtime.execution.session import Session
from tests.checkpoints import VOCAB_SIZE
from tests.models.greedy import OPTIONS, greedy, log_softmax


class Model(nnx.Module):
    """Stock NNX layers around marked attention, with one layer used twice."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB_SIZE, 32, rngs=rngs)
        self.mix = self.mix_again = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, batch, pools):
        x = self.mix(self.embed(batch.input_ids)).reshape(-1, 2, 16)
        x, pool = ops.paged_attention(8 * x, x, x, pools[0], batch)
        x = self.mix_again(ops.select_rows(x.reshape(-1, 32), batch.logits_indices))
        return self.embed.attend(8 * x), [pool]


@pytest.fixture
def run_export(tmp_path, tiny_checkpoint):
    def run(step, weights, **overrides):
        options = {"kv_shapes": [(2, 16)], "max_model_len": 256, "tokenizer": tiny_checkpoint}
        export(step, weights, tmp_path / "bundle", **options | overrides)
        return tmp_path / "bundle"

    return run


def assert_serves_as_it_runs(bundle, step, weights, kv_shapes):
    """Compares chunked, cached decoding with one eager call on the whole sequence."""
    prompt = np.random.default_rng(0).integers(0, 256, 70).tolist()
    with Session(bundle, OPTIONS) as session:
        assert session.same_bits
        tokens, logprobs = greedy(session, prompt, 4)
    _, logits = run_eagerly(step, weights, [[5, 6], prompt + tokens[:-1]], kv_shapes=kv_shapes)
    np.testing.assert_allclose(logprobs, log_softmax(logits[-4:]), atol=0.01)


def test_nnx_module_serves_as_it_runs_and_shared_weights_are_stored_once(run_export):
    model = Model(nnx.Rngs(0))
    bundle = run_export(Model.__call__, model)
    stored = load_file(bundle / "weights.safetensors")
    assert set(stored) == {"embed.embedding", "mix.kernel", "mix.bias"}
    assert_serves_as_it_runs(bundle, Model.__call__, model, [(2, 16)])


def test_example_architecture_serves_as_it_runs(run_export):
    step, weights = new_architecture.step, new_architecture.random_weights(VOCAB_SIZE)
    kv_shapes = [(1, new_architecture.HEAD_DIM)] * new_architecture.LAYERS
    bundle = run_export(step, weights, kv_shapes=kv_shapes)
    assert_serves_as_it_runs(bundle, step, weights, kv_shapes)


@pytest.mark.slow
def test_example_runs_as_a_script(tmp_path, tiny_checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), f"--tokenizer={tiny_checkpoint}"])
    runpy.run_path(new_architecture.__file__, run_name="__main__")
    assert len(capsys.readouterr().out.strip()) > len("''")


def lookup(weights, batch, pools):
    return ops.embedding(weights["table"], batch.input_ids[batch.logits_indices]), pools


TABLE = {"table": np.eye(4, dtype=np.float32)}


@pytest.mark.parametrize(
    ("step", "weights", "overrides", "message"),
    [
        (lambda *all: lookup(*all)[0], TABLE, {}, r"must return \(logits, pools\)"),
        (lambda *all: (lookup(*all)[0], []), TABLE, {}, "all 1 pools"),
        (lambda w, batch, pools: (w["table"][batch.input_ids], pools), TABLE, {}, "select_rows"),
        (lookup, {"table": np.eye(4)}, {}, "the weight table is float64"),
        (lookup, TABLE | {"heads": 4}, {}, "the weight heads is int"),
        (lookup, {"a": {"seq_lens": TABLE["table"]}}, {}, "a.seq_lens is named like"),
        (lookup, {"a.b": jnp.ones(1), "a": {"b": jnp.ones(2)}}, {}, "both named a.b"),
        (lookup, TABLE, {"kv_shapes": (2, 16)}, r"kv_shapes is \(2, 16\)"),
        (lookup, TABLE, {"max_model_len": 0}, "max_model_len is 0"),
    ],
)
def test_step_that_breaks_the_contract_is_refused(run_export, step, weights, overrides, message):
    with pytest.raises(HloserveError, match=message):
        run_export(step, weights, **overrides)
