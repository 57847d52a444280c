"""Whole programs, lowered for a GPU or TPU on a machine that has neither."""

import json
import math
import re
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from hloserve import LLM, SamplingParams
from hloserve.cli import inspect_command
from hloserve.hlo_tools import in_place
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.pipeline import Pass
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.kernels import pipeline
from hloserve.kernels.accelerator.lower import lower_for_accelerator
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution import pjrt, sizing
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.encoders import export_own
from tests.families import write_family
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
from tests.models.greedy import greedy
from tests.runtime.engine.test_images import scores
from tests.serving.test_adapters import FIRST, FIRST_TERMS, write_adapter
from tests.towers import write_bundle

pytestmark = pytest.mark.usefixtures("unoptimized_sessions")


@pytest.fixture(scope="module")
def experts_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return resolve_bundle(str(write_checkpoint(folder, "qwen3_moe", num_hidden_layers=1)))


def interpret(platform, monkeypatch, tmp_path):
    """From here on, the CPU runs what that platform would."""
    lower = partial(lower_for_accelerator, platform=platform, interpret=True)
    monkeypatch.setattr(pipeline, "_cpu_passes", lambda *_: [Pass(pipeline.KERNEL_PASS, lower)])
    monkeypatch.setattr(in_place, "pool_copies", lambda *_: [])  # the interpreter makes some
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.slow
def test_an_encoder_gives_the_cpus_vectors(platform, monkeypatch, tmp_path):
    bundle = export_own(tmp_path)
    monkeypatch.setattr(sizing, "smaller_steps", lambda *_: [])  # each takes seconds to compile

    def embed():
        with LLM(bundle, platform="cpu", max_num_batched_tokens=128) as llm:
            return np.array([each.embedding for each in llm.embed(["one", "and a longer one"])])

    expected = embed()
    interpret(platform, monkeypatch, tmp_path)
    np.testing.assert_allclose(embed(), expected, atol=0.01)


@pytest.mark.slow
def test_an_image_gives_the_cpus_answer_and_its_tower_lowers(
    platform, monkeypatch, tmp_path, capsys
):
    bundle = write_bundle(tmp_path, "gemma3")
    inspect_command.run(bundle / "vision.mlirbc", SessionOptions(platform=platform), True, None)
    assert json.loads(capsys.readouterr().out)["passes"][-1]["changes"]["linear kernels"] == 14

    options = {"platform": "cpu", "max_num_seqs": 1, "num_blocks": 6, "max_model_len": 64}
    first, second = expected = np.array(scores(bundle, **options))
    interpret(platform, monkeypatch, tmp_path)
    error = np.abs(scores(bundle, **options) - expected).mean()
    assert 0 < error < np.abs(first - second).mean() / 5


@pytest.mark.slow
def test_an_adapter_gives_the_cpus_answer(platform, monkeypatch, tmp_path, tiny_checkpoint):
    write_adapter(tmp_path / "adapter", tiny_checkpoint, FIRST, FIRST_TERMS)
    options = {"platform": "cpu", "max_num_batched_tokens": 24, "max_num_seqs": 2, "num_blocks": 4}
    options |= {"lora_modules": {"a": tmp_path / "adapter"}, "speculative": "off"}

    def score():
        with LLM(tiny_checkpoint, **options) as llm:
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            results = llm.generate([list(range(10))] * 2, params, lora=[None, "a"])
        return np.array([[p.logprob for p in each.prompt_logprobs[1:]] for each in results])

    base, adapted = expected = score()
    interpret(platform, monkeypatch, tmp_path)
    assert 0 < np.abs(score() - expected).mean() < 0.03 < np.abs(base - adapted).mean() / 3


@pytest.mark.slow
def test_a_hybrid_with_experts_gives_the_cpus_answer_through_the_kernels(
    platform, monkeypatch, tmp_path
):
    bundle = write_family(tmp_path, "qwen3_next", linear_key_head_dim=8, num_experts=2)
    options = SessionOptions(
        platform="cpu", max_num_batched_tokens=24, max_num_seqs=1, num_blocks=4, role="prefill"
    )
    with Session(bundle, options) as session:
        _, expected = greedy(session, range(40, 90), 1)
    interpret(platform, monkeypatch, tmp_path)
    with Session(bundle, options) as session:
        _, logprobs = greedy(session, range(40, 90), 1)
    assert 0 < np.abs(logprobs - expected).mean() < 0.03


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
