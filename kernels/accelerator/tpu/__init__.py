"""Kernels for TPUs, in Pallas on Mosaic."""

from hloserve.kernels.accelerator.tpu.attention import attend, pool_type
from hloserve.kernels.accelerator.tpu.delta import walk
from hloserve.kernels.accelerator.tpu.experts import grouped_matmul

__all__ = ["attend", "grouped_matmul", "pool_type", "walk"]
