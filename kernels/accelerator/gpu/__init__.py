"""Kernels for CUDA, in Pallas on Triton."""

from hloserve.kernels.accelerator.gpu.attention import attend, pool_type
from hloserve.kernels.accelerator.gpu.delta import walk
from hloserve.kernels.accelerator.gpu.experts import grouped_matmul

__all__ = ["attend", "grouped_matmul", "pool_type", "walk"]
