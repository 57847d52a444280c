"""Takes whole CUDA steps through XLA, Triton and ptxas for an H100, with no GPU.

It needs JAX's CUDA plug-in, so pytest does not collect it: `make test-cuda` does.
"""

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.extend import backend
from jaxlib import _jax

from hloserve.cli.main import launch
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.in_place import pool_copies
from hloserve.kernels.accelerator.gpu import attention
from hloserve.runtime.execution import pjrt
from tests.kernels.accelerator.real_shapes import (
    DECODE,
    MODELS,
    PREFILL,
    compiler_for,
    write_program,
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
POOL_BYTES = 48 << 30  # so large that a copy of any one cache stands out from the working space

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def compile_step(bytecode, count=1):
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{count}"
    )
    devices = tuple(topology.devices)
    with mlir.context():
        return devices[0].client.compile(
            mlir.parse(bytecode),
            executable_devices=_jax.DeviceList(devices),
            compile_options=backend.get_compile_options(count, 1, np.array(devices)[:, None]),
        )


def check_step(rewritten, count=1):
    executable = compile_step(rewritten.bytecode, count)
    assert not pool_copies(pjrt.compiled_hlo(executable), rewritten.signature)
    print("TEMP", executable.get_compiled_memory_stats().temp_size_in_bytes >> 20, [p.type.size_bytes >> 20 for p in rewritten.signature.parameters if p.aliased_output is not None])


@pytest.mark.parametrize("name", MODELS)
def test_a_decode_and_a_prefill_compile_and_copy_no_cache(tmp_path, name):
    compiler = compiler_for(write_program(tmp_path, name), "cuda", kv_cache_memory_bytes=POOL_BYTES)
    for shape in (DECODE, PREFILL):
        rewritten = compiler.rewrite(shape)
        left = rewritten.outcomes["lower_to_kernels"].left
        assert all(reason.startswith("recurrent") for reason in left)
        check_step(rewritten)
