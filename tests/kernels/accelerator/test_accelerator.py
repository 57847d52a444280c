"""The GPU and TPU paths, as far as a machine without either can run them."""

import importlib.util
import json
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

from hloserve.cli import inspect_command
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.pipeline import Pass
from hloserve.hlo_tools.signature import TensorType
from hloserve.kernels import pipeline
from hloserve.kernels.accelerator.lower import lower_for_accelerator
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.kernels.attention_cases import SHAPES, Case, check_attention, check_saturation, expected
from tests.models.greedy import greedy

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("jax.experimental.pallas.triton") is None,
    reason="this jax has no Triton back end",
)


def gpu_kernel(case):
    from hloserve.kernels.accelerator.gpu_attention import paged_attention

    interpret = jax.default_backend() != "gpu"
    return jax.jit(partial(paged_attention, **case.mark.attributes, interpret=interpret))


@needs_triton
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gpu_attention_matches_its_reference_in_any_batch(shape):
    check_attention(shape, gpu_kernel, tolerance=4e-3)  # its queries and weights are f16


@needs_triton
def test_gpu_kv_saturates_instead_of_overflowing():
    case = Case.make(*SHAPES[1])
    check_saturation(case, gpu_kernel(case))


@needs_triton
def test_a_whole_model_generates_the_right_tokens_through_the_gpu_kernel(
    tiny_bundle, monkeypatch, tmp_path
):
    options = SessionOptions(
        platform="cpu", max_num_batched_tokens=24, num_blocks=4, role="prefill"
    )
    prompt = list(range(40, 90))
    with Session(tiny_bundle, options) as session:
        tokens, logprobs = greedy(session, prompt, 12)
    interpreted = [Pass(pipeline.KERNEL_PASS, partial(lower_for_accelerator, platform="cpu"))]
    monkeypatch.setattr(pipeline, "_cpu_passes", lambda *_: interpreted)
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    with Session(tiny_bundle, options) as session:
        gpu_tokens, gpu_logprobs = greedy(session, prompt, 12)
    assert gpu_tokens == tokens
    assert 0 < np.abs(gpu_logprobs - logprobs)[range(12), tokens].mean() < 0.02


def test_the_tpu_layout_is_the_one_that_jaxs_kernel_reads(monkeypatch):
    """The kernel itself has no interpreter, so JAX's own reference for it stands in."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    from hloserve.kernels.accelerator import tpu_attention

    def kernel(q, *operands, sm_scale, sliding_window, **tiles):
        real = ref_ragged_paged_attention(
            q, *operands, sm_scale=sm_scale, sliding_window=sliding_window
        )
        return jax.numpy.pad(real, ((0, len(q) - len(real)), (0, 0), (0, 0)))

    monkeypatch.setattr(tpu_attention, "ragged_paged_attention", kernel)
    shape = SHAPES[-1]
    case = Case.make(*shape)
    pool = np.zeros(tpu_attention.pool_type(TensorType.of(case.pool)).shape, ml_dtypes.bfloat16)
    operands = map(jax.numpy.asarray, case.operands([(3, 0, 50)], pool))
    mixed, _ = tpu_attention.paged_attention(*operands, **case.mark.attributes)
    np.testing.assert_allclose(mixed[:50], expected(shape)[-150:-100], atol=0.05)


@pytest.mark.parametrize(
    ("platform", "kernel"),
    [pytest.param("cuda", "triton", marks=needs_triton), ("tpu", "tpu_custom_call")],
)
def test_inspect_lowers_a_bundle_for_an_absent_accelerator(tmp_path, capsys, platform, kernel):
    bundle = resolve_bundle(str(write_checkpoint(tmp_path / "model", head_dim=128)))
    options = SessionOptions(platform=platform, tensor_parallel_size=2)
    inspect_command.run(bundle, options, as_json=True, dump=tmp_path / "dump")
    report = json.loads(capsys.readouterr().out)
    assert report["passes"][-1]["changes"]["paged_attention kernels"] == 2
    first, *_, last = (path.read_text() for path in sorted((tmp_path / "dump").iterdir()))
    assert kernel in last
    assert kernel not in first


def test_a_fall_back_to_the_reference_is_reported(tiny_bundle, capsys):
    inspect_command.run(tiny_bundle, SessionOptions(platform="tpu"), as_json=True, dump=None)
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert "run as plain XLA: paged_attention" in warning
    assert "heads of 128" in warning


@pytest.mark.parametrize("option", [{"quantization": "int8"}, {"threads": 2}])
def test_an_option_that_the_platform_lacks_is_refused_by_name(tiny_bundle, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} exists only on the CPU"):
        Session(tiny_bundle, SessionOptions(platform="tpu", **option))
