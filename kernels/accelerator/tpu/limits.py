"""What the kernels may take of a v5e, which has the least of the TPUs that they are written for."""

LANES = 128  # an array's last axis is stored in pieces of this many
VMEM_BYTES = 16 << 20  # a kernel's blocks and scratch fit in this,
VMEM_LIMIT_BYTES = 2 * VMEM_BYTES  # and it asks for as much again, for the values in flight
SMEM_BYTES = 512 << 10  # half of what there is


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
