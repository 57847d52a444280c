import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.quantized import Scheme, joined
from hloserve.models.checkpoints.tensors import read_tensors, values_of
from hloserve.models.resolve import resolve_bundle
from tests.checkpoints import write_checkpoint, write_json
from tests.families import config_of, write_published
from tests.models.greedy import last_logits, relative_error

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def words(codes, bits, order=None):
    """Packs the last axis, lowest first or in that order."""
    runs = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.uint32)
    runs = runs if order is None else runs[..., order]
    return np.bitwise_or.reduce(runs << np.arange(0, 32, bits, np.uint32), -1).view(np.int32)


def quantised(form, shape, random):
    """Returns a layer's tensors by the ends of their names, and the weight that they stand for."""
    (outputs, inputs), method = shape, form.partition("-")[0]
    bits, group = (8, inputs) if "8" in form else (4, 32)
    codes = random.integers(0, 2**bits, shape)
    zeros = random.integers(2 ** (bits - 1) - 2, 2 ** (bits - 1) + 2, (outputs, inputs // group))
    dtype = np.float16 if method in ("awq", "gptq") else BF16
    scales = (random.uniform(0.2, 0.4, zeros.shape) / 2**bits).astype(dtype)
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        parts["scales"] = scales.T
    elif form == "gptq-sorted":
        parts, weight = quantised("gptq-4", shape, random)
        shuffle, shifts = random.permutation(inputs), np.arange(0, 32, 4)
        codes = (parts["qweight"].T[..., None] >> shifts & 15).reshape(shape)
        parts |= {"qweight": words(codes[:, shuffle], 4).T, "g_idx": parts["g_idx"][shuffle]}
        return parts, weight.take(shuffle, axis=1)
    elif method == "gptq":
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits)}
        parts |= {"scales": scales.T, "g_idx": np.arange(inputs, dtype=np.int32) // group}
        parts["bias"] = np.zeros(outputs, np.float16)
    elif method == "packed":
        parts = {"weight_packed": words(codes, bits), "weight_shape": np.array(shape)}
        parts |= {"weight_scale": scales, "weight_zero_point": words(zeros.T, bits).T}
        if bits == 8:
            zeros[:] = 128
            del parts["weight_zero_point"]
    elif method == "int":
        zeros[:] = 128
        parts = {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}
    else:
        values = random.normal(0, 60, shape).astype(FP8)
        tiles = random.uniform(1e-3, 2e-3, (-(-outputs // 24), inputs // 32)).astype(np.float32)
        parts = {"weight": values, "weight_scale_inv": tiles, "input_scale": np.float32([1])}
        return parts, values.astype(np.float32) * tiles.repeat(24, 0).repeat(32, 1)[:outputs]
    steps = (codes - zeros.repeat(group, 1)).astype(np.float32)
    return parts, steps * scales.astype(np.float32).repeat(group, 1)


def write_quantised(folder, form, family="qwen3", **settings):
    """Returns the quantised checkpoint, and the plain one with its values."""
    sizes = {"torch_dtype": "float32", "num_hidden_layers": 1, "moe_intermediate_size": 64}
    plain, small = (write_checkpoint(folder / name, family, **sizes) for name in ("plain", "small"))
    values, tensors, random = load_file(plain / "model.safetensors"), {}, np.random.default_rng(0)
    for name, weight in values.items():
        if not name.endswith("proj.weight"):
            tensors[name] = weight
            continue
        parts, values[name] = quantised(form, weight.shape, random)
        tensors |= {name[:-6] + end: np.ascontiguousarray(part) for end, part in parts.items()}
    save_file(values, plain / "model.safetensors")
    save_file(tensors, small / "model.safetensors")
    method = form.partition("-")[0]
    method = "compressed-tensors" if method in ("packed", "int") else method
    scheme = {"quant_method": method, "weight_block_size": [24, 32]} | settings
    config = json.loads((small / "config.json").read_text())
    write_json(small / "config.json", config | {"quantization_config": scheme})
    return small, plain


@pytest.mark.parametrize(
    "form", ["awq", "gptq-4", "gptq-8", "gptq-sorted", "packed-4", "packed-8", "int-8", "fp8"]
)
def test_each_layout_keeps_its_values(tmp_path, form):
    parts, expected = quantised(form, (40, 96), np.random.default_rng(0))
    save_file({f"a.{k}": np.ascontiguousarray(v) for k, v in parts.items()}, tmp_path / "file")
    scheme = Scheme(form.partition("-")[0], int("gptq" in form), (24, 32))
    tensors = joined(scheme, read_tensors(tmp_path / "file"), tmp_path)
    assert tensors.keys() - {"a.bias"} == {"a.weight"}
    np.testing.assert_array_equal(values_of(tensors["a.weight"]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "family"), [("gptq-4", "qwen3_moe"), ("gptq-sorted", "qwen3"), ("fp8", "llama")]
)
def test_a_quantised_checkpoint_answers_as_the_plain_one_with_its_values(tmp_path, form, family):
    small, plain = write_quantised(tmp_path, form, family)
    actual, session = last_logits(small)
    error = relative_error(actual, last_logits(plain)[0])
    assert session.same_bits
    assert error < (1e-4 if form == "fp8" else 0.03)


@pytest.mark.slow
def test_mxfp4_experts_have_the_values_that_transformers_gives_them(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (3, 10, 2, 16), np.uint8)
    scales = random.integers(110, 140, (3, 10, 2), np.uint8)
    save_file({"e.up_blocks": blocks, "e.up_scales": scales}, tmp_path / "file")
    tensors = joined(Scheme("mxfp4", 0, (1, 1)), read_tensors(tmp_path / "file"), tmp_path)
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().mT
    np.testing.assert_array_equal(values_of(tensors["e.up_blocks"]), expected.numpy())


@pytest.mark.slow
def test_gpt_oss_in_mxfp4_answers_as_the_plain_one_with_its_values(tmp_path):
    import torch
    from safetensors import torch as files
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes, random = {"hidden_size": 64, "intermediate_size": 96}, np.random.default_rng(0)
    plain = write_published(tmp_path / "plain", "gpt_oss", **sizes)
    small = shutil.copytree(plain, tmp_path / "small")
    values = files.load((plain / "model.safetensors").read_bytes())
    tensors = dict(values)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.tensor(random.integers(0, 256, (*shape, 16), np.uint8))
        scales = torch.tensor(random.integers(121, 124, shape, np.uint8))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    files.save_file(values, plain / "model.safetensors")
    files.save_file(tensors, small / "model.safetensors")
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    write_json(small / "config.json", config_of("gpt_oss", quantization_config=scheme, **sizes))
    actual, session = last_logits(small)
    assert session.same_bits and relative_error(actual, last_logits(plain)[0]) < 0.03


@pytest.mark.parametrize(
    ("form", "settings", "edits", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, {}, "quant_method is 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, {}, "awq with version 'GEMV' is not implemented"),
        ("gptq-4", {"bits": 3}, {}, "gptq with bits 3"),
        ("packed-4", {"transform_config": {"config_groups": 1}}, {}, "with transform_config"),
        ("gptq-4", {}, {"g_idx": lambda a: 0 * a}, "g_idx does not list 2 groups of one size"),
        ("gptq-4", {}, {"bias": lambda a: a + 1}, "no place for, such as .*up_proj.bias"),
        ("awq", {}, {"scales": lambda a: a[:, 1:]}, r"scales is F16.2, 95., which does not fit"),
        ("int-8", {}, {"weight_scale": lambda a: a.repeat(4, 1)}, "groups of 16 inputs"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, form, settings, edits, message):
    small, _ = write_quantised(tmp_path, form, **settings)
    tensors = load_file(small / "model.safetensors")
    for end, edit in edits.items():
        name = f"model.layers.0.mlp.up_proj.{end}"
        tensors[name] = np.ascontiguousarray(edit(tensors[name]))
    save_file(tensors, small / "model.safetensors")
    with pytest.raises(HloserveError, match=message):
        resolve_bundle(str(small))


def test_experts_with_reordered_inputs_are_refused_by_name(tmp_path):
    with pytest.raises(HloserveError, match="desc_act"):
        resolve_bundle(str(write_quantised(tmp_path, "gptq-sorted", "qwen3_moe")[0]))
