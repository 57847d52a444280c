"""Reads the few fields of an HloModuleProto that the scan and the checks need."""

import functools
from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from hloserve.hlo_tools.signature import Parameter, Signature, TensorType

# Field numbers are those of XLA's hlo.proto and xla_data.proto. A list marks a repeated field.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Shape": {"element_type": (2, int), "dimensions": (3, [int]), "parts": (4, ["Shape"])},
    "Metadata": {"op_name": (2, str)},
    "Instruction": {
        "opcode": (2, str),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "parameter_number": (9, int),
        "custom_call_target": (28, str),
        "id": (35, int),
    },
    "Computation": {"instructions": (2, ["Instruction"]), "id": (5, int), "root_id": (6, int)},
    "Alias": {"output_index": (1, [int]), "parameter_number": (2, int)},
    "Aliases": {"entries": (1, ["Alias"])},
    "Dump": {"module": (1, bytes)},
    "Module": {
        "computations": (3, ["Computation"]),
        "entry_computation_id": (6, int),
        "schedule": (7, bytes),
        "aliases": (8, "Aliases"),
    },
}
_ELEMENT_TYPES = {
    **dict(enumerate(["i1", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64"], start=1)),
    **{10: "f16", 11: "f32", 12: "f64", 13: "tuple", 16: "bf16", 19: "f8E5M2", 20: "f8E4M3FN"},
}


@dataclass(frozen=True)
class Instruction:
    opcode: str
    type: TensorType
    custom_call_target: str


@dataclass(frozen=True)
class HloModule:
    proto: bytes
    signature: Signature
    instructions: tuple[Instruction, ...]
    is_optimized: bool


def read_hlo(proto: bytes) -> HloModule:
    """Takes an HloModuleProto, or the HloProto that XLA dumps. Raises ValueError on others."""
    try:
        module, entry, root = _parse(proto)
    except ValueError:
        proto = _decode("Dump", proto).module
        module, entry, root = _parse(proto)
    aliases = {a.parameter_number: (a.output_index or [0])[0] for a in module.aliases.entries}
    found = {i.parameter_number: i for i in entry.instructions if i.opcode == "parameter"}
    parameters = (
        Parameter(index, _name(i.metadata.op_name), _type(i.shape), aliases.get(index))
        for index, i in sorted(found.items())
    )
    instructions = tuple(
        Instruction(i.opcode, _type(i.shape), i.custom_call_target)
        for computation in module.computations
        for i in computation.instructions
    )
    signature = Signature(tuple(parameters), tuple(map(_type, root.parts or [root])))
    is_optimized = bool(module.schedule) or any(i.opcode == "fusion" for i in instructions)
    return HloModule(proto, signature, instructions, is_optimized)


def _parse(proto: bytes) -> tuple[Any, Any, Any]:
    """The module, its entry computation, and the shape of that one's result."""
    module = _decode("Module", proto)
    for entry in module.computations:
        for instruction in entry.instructions:
            if (entry.id, instruction.id) == (module.entry_computation_id, entry.root_id):
                return module, entry, instruction.shape
    raise ValueError("it is not an HLO module with an entry computation")


def _decode(name: str, proto: bytes) -> Any:
    try:
        return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name)).FromString(
            proto
        )
    except message.DecodeError as error:
        raise ValueError("it is not an HLO proto") from error


def _name(op_name: str) -> str | None:
    return op_name.replace("\\'", "'") or None  # XLA's importer escapes the quotes in JAX's paths


def _type(shape: Any) -> TensorType:
    dtype = _ELEMENT_TYPES.get(shape.element_type, f"type{shape.element_type}")
    return TensorType(dtype, tuple(size if size >= 0 else None for size in shape.dimensions))


@functools.cache
def _pool() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {int: kinds.TYPE_INT64, str: kinds.TYPE_STRING, bytes: kinds.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = described.field.add(name=field_name, number=number, label=kinds.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = kinds.LABEL_REPEATED, kind[0]
            field.type = scalars.get(kind, kinds.TYPE_MESSAGE)
            if isinstance(kind, str):
                field.type_name = kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
