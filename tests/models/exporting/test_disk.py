"""What a model takes on disk."""

import shutil

import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.program import load_program
from hloserve.kernels.cpu.stored import quantize
from hloserve.models.exporting import bundle as writing
from hloserve.models.exporting.checkpoint_export import export_checkpoint
from hloserve.models.exporting.quantizing import Quantizer
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.weights import weights_digest
from tests.checkpoints import write_checkpoint
from tests.models.greedy import last_logits

SIZES = {"num_hidden_layers": 1, "moe_intermediate_size": 64}


def weights_bytes(bundle):
    return (bundle / "weights.safetensors").stat().st_size


def test_a_cached_bundle_reads_its_weights_from_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MIN_BORROWED_BYTES", 2000)
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "qwen3_moe", **SIZES)
    cached = resolve_bundle(str(checkpoint))
    export_checkpoint(str(checkpoint), whole := tmp_path / "whole")
    assert weights_bytes(cached) < 0.02 * weights_bytes(whole)
    borrowing, own = load_program(cached).weights, load_program(whole).weights
    assert {*borrowing} == {*own}
    assert all(borrowing[name].tobytes() == own[name].tobytes() for name in own)
    assert weights_digest(borrowing) == weights_digest(own)  # so they share saved KV

    with pytest.raises(HloserveError, match="was copied from the cache"):
        load_program(shutil.copytree(cached, tmp_path / "copy"))
    unread = load_program(cached).weights
    write_checkpoint(checkpoint, "qwen3_moe", seed=1, **SIZES)
    with pytest.raises(HloserveError, match="does not match its checksum"):
        unread["lm_head.weight"]
    shutil.rmtree(checkpoint)
    with pytest.raises(HloserveError, match="cannot read weights from"):
        unread["lm_head.weight"]


@pytest.mark.slow
def test_a_quantised_export_is_small_and_has_the_bits_of_quantising_at_load(tmp_path):
    checkpoint, small = write_checkpoint(tmp_path / "in", "qwen3_moe", **SIZES), tmp_path / "out"
    export_checkpoint(str(checkpoint), small, quantizer=Quantizer("int4", quantize))
    expected, session = last_logits(checkpoint, quantization="int4", calibration="none")
    np.testing.assert_array_equal(last_logits(small)[0], expected)
    assert weights_bytes(small) < 1.05 * session.weight_bytes
