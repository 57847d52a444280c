"""Takes whole CUDA steps through XLA, Triton and ptxas for an H100, with no GPU.

It needs JAX's CUDA plug-in, so pytest does not collect it: `make test-cuda` does.
"""

import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.extend import backend
from jaxlib import _jax

from hloserve.cli import inspect_command
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.in_place import pool_copies
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.scan import scan
from hloserve.kernels.accelerator.gpu import attention
from hloserve.kernels.pipeline import KERNEL_PASS
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.sizing import WORKING_BYTES
from tests.kernels.accelerator.real_shapes import (
    DECODE,
    IMAGE,
    LONG_TEXTS,
    PREFILL,
    STORED,
    compiler_for,
    llama_adapters,
    write_encoder_program,
    write_program,
    write_recurrent_program,
    write_vision_program,
)

H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "12.8.0" compile_time_toolkit_version: "12.8.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 patch: 0 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
POOL_BYTES = 24 << 30  # so large that a copy of any one cache stands out from the working space

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def compile_step(bytecode, count=1, **flags):
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{count}"
    )
    devices = tuple(topology.devices)
    options = backend.get_compile_options(count, 1, np.array(devices)[:, None], flags)
    with mlir.context():
        return devices[0].client.compile(
            mlir.parse(bytecode), _jax.DeviceList(devices), compile_options=options
        )


def check_step(path, shape, count=1, own_matmuls=False, pool_bytes=POOL_BYTES, **options):
    """XLA's own matmul kernels take most of its time, so all but one step leave them to cuBLAS."""
    options |= {"kv_cache_memory_bytes": pool_bytes, "tensor_parallel_size": count}
    rewritten = compiler_for(path, "cuda", **options).rewrite(shape)
    assert all(re.search("^recurrent|widens", why) for why in rewritten.outcomes[KERNEL_PASS].left)
    executable = compile_step(
        rewritten.bytecode,
        count,
        xla_gpu_enable_triton_gemm=own_matmuls,
        xla_gpu_fail_ptx_compilation_on_register_spilling=not own_matmuls,
    )
    assert not pool_copies(pjrt.compiled_hlo(executable), rewritten.signature), "a cache is copied"
    caches = [p.type.size_bytes for p in scan(rewritten.signature).kv_caches]
    working_bytes = executable.get_compiled_memory_stats().temp_size_in_bytes
    assert working_bytes < min([*caches, WORKING_BYTES["cuda"]])
    return rewritten.outcomes[KERNEL_PASS].kernels


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_program(tmp_path_factory.mktemp("llama"), "llama-3.1-8b")


# Each kernel is in a decode and in a prefill, if Llama's steps and gpt-oss's prefill are counted,
# which later tests compile.
STEPS = {
    "phi-3-mini": PREFILL,
    "qwen3-30b-a3b": PREFILL,
    "gemma-2-9b": PREFILL,
    "gemma-4-e4b": DECODE,
    "gpt-oss-20b": DECODE,
    "deepseek-v3": PREFILL,
    "qwen3.5-9b": DECODE,
    "granite-4-h-micro": PREFILL,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_compiles_and_copies_no_cache(tmp_path, name):
    check_step(write_program(tmp_path, name), STEPS[name])


@pytest.mark.parametrize(("name", "shape"), [("llama-3.1-8b", DECODE), ("gpt-oss-20b", PREFILL)])
def test_weights_stored_quantised_widen_within_the_working_space(tmp_path, name, shape):
    kernels = check_step(write_program(tmp_path, name, STORED[name]), shape)
    assert Op.LINEAR in kernels and (Op.ROUTED_EXPERTS in kernels) == ("oss" in name)


@pytest.mark.parametrize(
    ("name", "shape", "count"), [("modernbert-large", LONG_TEXTS, 1), ("minilm", DECODE, 2)]
)
def test_an_encoder_compiles_with_the_attention_kernel(tmp_path, name, shape, count):
    path = write_encoder_program(tmp_path, name)
    assert Op.SELF_ATTENTION in check_step(path, shape, count, pool_bytes=None)


def test_an_image_tower_compiles_with_the_attention_kernel(tmp_path):
    assert Op.SELF_ATTENTION in check_step(write_vision_program(tmp_path), IMAGE, pool_bytes=None)


def test_adapters_compile_for_two_devices(llama):
    check_step(llama, PREFILL, count=2, lora_modules=llama_adapters())


def test_a_plain_recurrence_compiles_and_copies_no_cache(tmp_path):
    check_step(write_recurrent_program(tmp_path), PREFILL)


def test_a_step_compiles_for_two_devices_with_all_of_xlas_defaults(llama):
    check_step(llama, DECODE, count=2, own_matmuls=True)


@pytest.mark.parametrize(
    ("keys", "num_warps", "fault"), [(1024, 16, "(?i)shared memory"), (128, 1, "register spilling")]
)
def test_control_a_kernel_with_tiles_that_do_not_fit_fails(
    llama, monkeypatch, keys, num_warps, fault
):
    tiling = attention.Tiling(tokens=4, members=4, keys=keys, splits=1, num_warps=num_warps)
    monkeypatch.setattr(attention.Tiling, "choose", lambda *_: tiling)
    with pytest.raises(jax.errors.JaxRuntimeError, match=fault):
        check_step(llama, DECODE)


def test_control_a_write_that_is_not_in_place_fails(llama, monkeypatch):
    launch = attention.launch
    monkeypatch.setattr(
        attention, "launch", lambda *a, input_output_aliases=None, **k: launch(*a, **k)
    )
    with pytest.raises(AssertionError, match="a cache is copied"):
        check_step(llama, DECODE)


def test_inspect_lowers_for_cuda_on_this_jax_with_no_gpu(llama, capsys):
    inspect_command.run(llama, SessionOptions(platform="cuda"), as_json=True, dump=None)
    assert '"paged_attention kernels": 1' in capsys.readouterr().out
