"""Checks, on what XLA compiled, that a step updates the KV pool where it lies."""

from hloserve.hlo_tools.hlo_proto import read_hlo
from hloserve.hlo_tools.signature import Signature


def pool_copies(compiled_proto: bytes, signature: Signature) -> list[str]:
    """Describes each way in which the step's cost would follow the size of the pool."""
    compiled = read_hlo(compiled_proto)
    pools = [p for p in signature.parameters if p.aliased_output is not None]
    faults = [
        f"{p} no longer aliases its output"
        for p in pools
        if compiled.signature.parameters[p.index].aliased_output != p.aliased_output
    ]
    shapes = {p.type.dims for p in pools}
    faults += [
        f"XLA makes a {i.opcode} of a whole KV buffer, as {i.type}"
        for i in compiled.instructions
        if i.opcode in ("copy", "convert") and i.type.dims in shapes
    ]
    return list(dict.fromkeys(faults))
