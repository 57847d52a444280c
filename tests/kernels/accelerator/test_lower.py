"""Whole programs, lowered for a GPU or TPU on a machine that has neither."""

import json
import math
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from hloserve.cli import inspect_command
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.kernels import pipeline
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution import pjrt, sizing
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.kernels.accelerator.real_shapes import (
    ENCODERS,
    LONG_TEXTS,
    MODELS,
    PREFILL,
    STORED,
    compiler_for,
    llama_adapters,
    write_encoder_program,
    write_program,
    write_recurrent_program,
)


@pytest.fixture(scope="module")
def experts_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return resolve_bundle(str(write_checkpoint(folder, "qwen3_moe", num_hidden_layers=1)))


def test_inspect_lowers_a_split_bundle_for_an_absent_accelerator(
    experts_bundle, tmp_path, capsys, platform
):
    options = SessionOptions(platform=platform, tensor_parallel_size=2)
    inspect_command.run(experts_bundle, options, as_json=True, dump=tmp_path)
    report = json.loads(capsys.readouterr().out)
    changes = report["passes"][-1]["changes"]
    assert changes["paged_attention kernels"] == changes["experts kernels"] == 1
    assert not report["warnings"]
    first, *_, last = (path.read_text() for path in sorted(tmp_path.iterdir()))
    kernel = {"cuda": "triton", "tpu": "tpu_custom_call"}[platform]
    assert kernel in last and kernel not in first
    (ends,) = re.findall(rf"call @{platform}\.experts\.\d+\.main\(%arg(\d+)", last)
    assert int(ends) == report["role_indices"]["query_start_loc"], "experts must skip padding"


def test_a_fall_back_to_the_reference_is_reported(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, torch_dtype="float16")
    inspect_command.run(folder, SessionOptions(platform="tpu"), as_json=True, dump=None)
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert "run as plain XLA: experts: TPU kernels cannot read f16" in warning


def test_a_plain_recurrence_lowers_with_a_warning(tmp_path):
    (warning,) = pipeline.judge(
        compiler_for(write_recurrent_program(tmp_path), "tpu").rewrite()
    ).warnings
    assert "recurrent: its tokens go one at a time" in warning


def stored_bytes(shape, dtype):
    """A TPU pads the last two axes to whole tiles."""
    size = np.dtype(dtype).itemsize
    if len(shape) == 1:
        return shape[0] * size
    *rest, rows, lanes = 1, *(n or 1 for n in shape)
    tile_rows = 32 // size
    return math.prod(rest) * -(-rows // tile_rows) * tile_rows * -(-lanes // 128) * 128 * size


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS | ENCODERS)
def test_tpu_kernels_of_real_models_fit_a_v5es_memories(tmp_path, monkeypatch, name):
    calls, pallas_call = [], pl.pallas_call

    def spy(kernel, out_shape, *, grid_spec, **settings):
        def run(*operands):
            scalars = grid_spec.num_scalar_prefetch
            smem = sum(x.nbytes for x in jax.tree.leaves(operands[:scalars]))
            scratch = (x for x in grid_spec.scratch_shapes if isinstance(x, pl.MemoryRef))
            vmem = sum(
                stored_bytes(x.shape, x.dtype) for x in scratch if x.memory_space == pltpu.VMEM
            )
            specs = jax.tree.leaves([grid_spec.in_specs, grid_spec.out_specs])
            for spec, x in zip(
                specs, jax.tree.leaves([operands[scalars:], out_shape]), strict=True
            ):
                size = 2 * stored_bytes(spec.block_shape, x.dtype) if spec.block_shape else 0
                smem += size * (spec.memory_space == pltpu.SMEM)
                vmem += size * (spec.memory_space != pltpu.SMEM)
            calls.append((vmem, smem))
            return pallas_call(kernel, out_shape, grid_spec=grid_spec, **settings)(*operands)

        return run

    monkeypatch.setattr(pl, "pallas_call", spy)
    write, shape = (
        (write_program, PREFILL) if name in MODELS else (write_encoder_program, LONG_TEXTS)
    )
    rewritten = compiler_for(write(tmp_path, name), "tpu").rewrite(shape)
    assert not rewritten.outcomes[pipeline.KERNEL_PASS].left
    vmem, smem = np.max(calls, axis=0)
    assert 1 << 20 < vmem <= 16 << 20 and 0 < smem <= 512 << 10


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_quantised_weights_and_adapters_lower_for_two_tpus(tmp_path, name):
    adapters = llama_adapters() if "llama" in name else ()
    path = write_program(tmp_path, name, STORED[name])
    options = {"tensor_parallel_size": 2, "lora_modules": adapters}
    outcomes = compiler_for(path, "tpu", **options).rewrite(PREFILL).outcomes
    lowered = outcomes[pipeline.KERNEL_PASS]
    assert lowered.left and all("XLA widens them" in why for why in lowered.left)
    assert outcomes["add_adapters"].changes if adapters else Op.ROUTED_EXPERTS in lowered.kernels


def devices_with(*statistics):
    devices = pjrt.Devices("cpu", 1)
    devices.all = [SimpleNamespace(memory_stats=lambda each=each: each) for each in statistics]
    return devices


@pytest.mark.parametrize("statistics", [None, {"bytes_in_use": 0}])
def test_a_device_that_counts_no_memory_needs_the_pools_size(tiny_bundle, statistics):
    program, devices = load_program(tiny_bundle), devices_with(statistics)
    options = SessionOptions(platform="cuda", num_blocks=9)
    assert sizing.kv_budget_bytes(program, options, devices) is None
    with pytest.raises(ValueError, match="size the KV pool with --kv_cache_memory_bytes"):
        sizing.kv_budget_bytes(program, SessionOptions(platform="cuda"), devices)


@pytest.mark.slow
def test_a_padded_pool_that_every_device_holds_whole_fills_their_memory_and_fits(tmp_path):
    program, free = load_program(write_program(tmp_path, "deepseek-v3")), 16 << 30
    options = SessionOptions(platform="tpu", tensor_parallel_size=4)
    devices = devices_with(*[{"bytes_limit": free + 5, "bytes_in_use": 5}] * 4)
    budget = sizing.kv_budget_bytes(program, options, devices)
    config = SessionConfig.from_program(program, options, budget)
    held = scan(Compiler(program, options, config).rewrite().signature)
    used = sum(p.type.size_bytes for p in (*held.weights, *held.kv_caches))
    assert 0.75 < used / (free - sizing.WORKING_BYTES["tpu"]) <= 1


@pytest.mark.parametrize("option", [{"quantization": "int8"}, {"threads": 2}])
def test_an_option_that_the_platform_lacks_is_refused_by_name(tiny_bundle, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} exists only on the CPU"):
        Session(tiny_bundle, SessionOptions(platform="tpu", **option))
