"""A process with several host devices, since their number is fixed when JAX starts."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest

from tests.quick_jit import NO_LLVM_PASSES, compile_sessions_with


def start_process(num_devices):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (num_devices,))


def _set_up(num_devices):
    jax.config.update("jax_num_cpu_devices", num_devices)
    compile_sessions_with(pytest.MonkeyPatch(), NO_LLVM_PASSES)
