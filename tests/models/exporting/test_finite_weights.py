import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloserve import LLM, HloserveError
from hloserve.hlo_tools import load_program
from hloserve.hlo_tools.finite import FiniteCheck
from hloserve.hlo_tools.signature import DTYPES
from hloserve.models import export, ops
from hloserve.models.exporting.checkpoint_export import export_checkpoint
from tests.checkpoints import VOCAB_SIZE, write_checkpoint

V_PROJ = "layers.0.self_attn.v_proj.weight"


def spoil(path, name, value):
    weights = load_file(path)
    weights[name].reshape(-1)[5] = value
    save_file(weights, path)


@pytest.fixture
def unchecked(tiny_bundle, tmp_path):
    """A bundle with no checksums."""
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    (bundle / "manifest.json").unlink()
    return bundle


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8E4M3FN", "f8E5M2"])
def test_exactly_the_values_that_are_not_finite_are_refused(dtype):
    size = DTYPES[dtype].itemsize
    every = np.arange(256**size, dtype=f"u{size}").view(DTYPES[dtype])
    is_finite = np.isfinite(every.astype(np.float32))
    FiniteCheck(None).check("w", every[is_finite])
    for bad in every[~is_finite].reshape(-1, 1):
        with pytest.raises(HloserveError, match="the weight w is not finite"):
            FiniteCheck(None).check("w", bad)


def test_the_last_value_of_a_large_weight_is_looked_at():
    values = np.full(1_000_001, ml_dtypes.finfo(np.float32).min)
    values[-1] = -np.inf
    with pytest.raises(HloserveError, match="an infinity"):
        FiniteCheck(None).check("w", values)


@pytest.mark.parametrize(
    ("name", "value"), [(V_PROJ, np.nan), ("layers.0.self_attn.q_proj.bias", -np.inf)]
)
def test_checkpoint_is_refused_at_export(tmp_path, name, value):
    checkpoint = write_checkpoint(tmp_path / "model", "qwen2", num_hidden_layers=1)
    spoil(checkpoint / "model.safetensors", f"model.{name}", value)
    with pytest.raises(HloserveError, match=f"the weight {name} in {checkpoint} is not finite"):
        export_checkpoint(str(checkpoint), tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_bundle_is_refused_as_it_loads(unchecked):
    spoil(unchecked / "weights.safetensors", V_PROJ, np.nan)
    with pytest.raises(HloserveError, match=f"{V_PROJ} in .*weights.safetensors .* a NaN"):
        LLM(unchecked, num_blocks=64)


@pytest.mark.parametrize("name", [V_PROJ, "norm.weight", "embed_tokens.weight"])
def test_infinity_that_a_bundle_multiplies_is_refused(unchecked, name):
    spoil(unchecked / "weights.safetensors", name, -np.inf)
    with pytest.raises(HloserveError, match=f"{name} in .* an infinity"):
        load_program(unchecked).weights[name]


def test_own_model_may_mask_with_an_infinity_but_not_multiply_by_one(tiny_checkpoint, tmp_path):
    def step(weights, batch, pools):
        x = ops.select_rows(ops.embedding(weights["table"], batch.input_ids), batch.logits_indices)
        x = ops.layer_norm(x, weights["gain"], epsilon=1e-6)
        return x @ weights["head"].T + weights["mask"], pools

    def exported(**changes):
        shapes = {"table": (VOCAB_SIZE, 8), "head": (VOCAB_SIZE, 8), "gain": 8, "mask": VOCAB_SIZE}
        weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        for name, value in changes.items():
            weights[name][7] = value
        sizes = {"kv_shapes": [(1, 8)], "max_model_len": 32}
        export(step, weights, tmp_path / "bundle", tokenizer=tiny_checkpoint, **sizes)
        (tmp_path / "bundle/manifest.json").unlink()
        return load_program(shutil.move(tmp_path / "bundle", tmp_path / "unchecked")).weights

    assert exported(mask=-np.inf)["mask"][7] == -np.inf
    for name, value in {"mask": np.nan, "head": -np.inf, "table": np.inf, "gain": np.inf}.items():
        with pytest.raises(HloserveError, match=f"the weight {name} is not finite"):
            exported(**{name: value})
