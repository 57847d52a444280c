import json
import logging

import jax
import numpy as np
import pytest

from hloserve import LLM, SamplingParams
from hloserve.cli import inspect_command
from hloserve.hlo_tools import SessionOptions
from hloserve.runtime.execution.session import Session
from tests.plain_program import BLOCK_SIZE, PlainModel

pytestmark = pytest.mark.usefixtures("unoptimized_sessions")

PROMPTS = [list(range(60, 60 + length)) for length in (1, 8, 19)]


def mean_error(model, bundle, **options):
    """Of the log-probabilities of concurrent greedy requests, against the model run plainly."""
    with LLM(str(bundle), **options) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=6, temperature=0, logprobs=0))
    errors = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = np.pad([*prompt, *result.token_ids], (0, 19 - len(prompt)))
        expected = jax.nn.log_softmax(model.logits(ids))[len(prompt) - 1 :]
        errors += [
            abs(e[t] - p.logprob)
            for e, t, p in zip(expected, result.token_ids, result.logprobs, strict=False)
        ]
    assert len(errors) == 18
    return np.mean(errors)


def inspect(bundle, capsys, **options):
    inspect_command.run(bundle, SessionOptions(**options), as_json=True, dump=None)
    return json.loads(capsys.readouterr().out)


def step_of(report, name):
    return next(step for step in report["passes"] if step["name"] == name)


@pytest.mark.parametrize(
    ("form", "order", "sizes"),
    [
        ("mlir", 0, {}),
        ("hlo", 1, {"tokens": 5, "requests": 3}),
        ("hlo.pb", 4, {"tokens": 1, "requests": 1}),
    ],
)
def test_a_plain_program_serves_concurrent_requests(tmp_path, form, order, sizes):
    model = PlainModel(**sizes)
    assert mean_error(model, model.save(tmp_path, form, order)) < 1e-4


def test_a_flat_pool_works_with_explicit_sizes(tmp_path):
    model = PlainModel(flat_pool=True)
    bundle, slice_bytes = model.save(tmp_path), 4 * int(np.prod(model.block_shape))
    with pytest.raises(ValueError, match="--slice_byte_size"):
        Session(bundle)
    with pytest.raises(ValueError, match="divide the KV buffer"):
        Session(bundle, SessionOptions(block_size=BLOCK_SIZE, slice_byte_size=slice_bytes + 4))
    assert mean_error(model, bundle, block_size=BLOCK_SIZE, slice_byte_size=slice_bytes) < 1e-4


def test_inspect_says_what_was_accelerated_and_what_was_left(tmp_path, capsys):
    report = inspect(PlainModel().save(tmp_path), capsys)
    recognized = step_of(report, "recognize_ops")
    assert recognized["changes"] == {
        "plain gather ops given kernels": 2,
        "plain dot_general ops given kernels": 7,
    }
    assert list(recognized["left"].values()) == [4]
    assert report["same_bits"] is False


def test_a_bf16_pool_is_updated_in_place(tmp_path, caplog, capsys):
    model = PlainModel(dtype="bfloat16")
    with caplog.at_level(logging.WARNING):
        assert mean_error(model, model.save(tmp_path)) < 0.05
    assert "whole KV buffer" not in caplog.text
    changes = step_of(inspect(tmp_path, capsys), "store_kv_as_bits")["changes"]
    assert changes == {"bf16 KV buffers kept as integers": 2}


def test_a_step_that_converts_its_whole_pool_gets_a_warning(tmp_path, caplog):
    class Wasteful(PlainModel):
        def step(self, inputs):
            logits, pools = super().step(
                inputs | {"state": [p.astype("float32") for p in inputs["state"]]}
            )
            return logits, [pool.astype(self.dtype) for pool in pools]

    with caplog.at_level(logging.WARNING):
        Session(Wasteful(dtype="bfloat16").save(tmp_path)).close()
    assert "XLA makes a convert of a whole KV buffer" in caplog.text


def test_a_plain_program_can_be_quantised(tmp_path):
    model = PlainModel()
    assert 1e-4 < mean_error(model, model.save(tmp_path), quantization="int8") < 0.03


def test_the_engine_keeps_within_static_shapes(tmp_path):
    bundle = PlainModel().save(tmp_path)
    for option in ("max_num_seqs", "max_num_batched_tokens", "max_model_len", "num_blocks"):
        with pytest.raises(ValueError, match=option):
            Session(bundle, SessionOptions(**{option: 100}))


def test_inspect_prints_the_parameters_of_a_program_that_it_must_refuse(tmp_path, capsys):
    path = tmp_path / "step.mlir"
    path.write_text(jax.jit(lambda ids: ids).lower(np.zeros(4, np.int32)).as_text(debug_info=True))
    with pytest.raises(ValueError, match="no KV buffers"):
        inspect_command.run(path, SessionOptions(), as_json=False, dump=None)
    assert "i32[4]" in capsys.readouterr().out


def test_inspect_takes_a_checkpoint_as_the_other_commands_do(tiny_checkpoint, capsys):
    report = inspect(tiny_checkpoint, capsys, role="prefill", full_batch_size=3)
    assert (report["full_batch_size"], report["kv_cache_batch_size"]) == (3, 3)
    assert report["same_bits"] is True
