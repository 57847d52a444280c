"""Runs one marked op through the real passes and kernels."""

import jax
import numpy as np

from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.contract import OP_ATTRIBUTE
from hloserve.hlo_tools.entry import write_parameters
from hloserve.hlo_tools.mlir import func, ir
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.passes.pipeline import Pass, run_pipeline
from hloserve.hlo_tools.signature import Parameter, TensorType
from hloserve.kernels.cpu.library import Codec, load_library
from hloserve.kernels.cpu.passes.forms import set_codecs
from hloserve.kernels.pipeline import build_pipeline
from hloserve.runtime.execution import pjrt
from tests import quick_jit  # noqa: F401 (`make test-arm` leaves out tests/conftest.py)


def reference_of(mark):
    return jax.jit(mark.run)


class Kernel:
    """Compiled for these operands. A call may change those that are not weights."""

    def __init__(self, mark, operands, build, threads=2, **options):
        types = [TensorType.of(operand) for operand in operands]
        options = SessionOptions(platform="cpu", threads=threads, **options)
        passes = build_pipeline(options, types, load_library(build))
        if options.quantization:  # the real pass keeps a lone matrix, as a head, in 8 bits
            codec = Codec[options.quantization.upper()]
            at = [each.name for each in passes].index("quantize_weights")
            passes[at] = Pass(
                "quantize_weights", lambda module: set_codecs(module, lambda _: codec)
            )
        self.rewritten = run_pipeline(_program(mark, types), passes)
        assert self.rewritten.outcomes["lower_to_kernels"].changes[f"{mark.op} kernels"] == 1
        self._executable = pjrt.Devices("cpu", 1).compile(self.rewritten.bytecode)
        *self._kept, packed = self.rewritten.signature.parameters
        used = self.rewritten.weight(lambda name: operands[int(name)], packed.name, 0)
        self.packed_bytes = len(used)
        self._packed = jax.device_put(np.pad(used, (0, packed.type.size_bytes - len(used))))

    def __call__(self, *operands):
        arguments = [jax.device_put(operands[int(p.name)]) for p in self._kept]
        outputs = pjrt.execute(self._executable, [*arguments, self._packed])
        results = [np.array(part) for (part,) in outputs]
        return results if len(results) > 1 else results[0]


def _program(mark, types):
    with mlir.context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            entry = func.FuncOp("main", ([mlir.to_ir(type) for type in types], []))
        with ir.InsertionPoint(entry.add_entry_block()):
            marking = {OP_ATTRIBUTE: mlir.to_attribute(mark.to_json())}
            functions = mlir.Functions(module, "cpu")
            call = functions.call("op", mark.run, list(entry.arguments), marking)
            func.ReturnOp(list(call.results))
        aliases = [1 if index == mark.op.pool else None for index in range(len(types))]
        write_parameters(
            module, tuple(Parameter(i, str(i), t, aliases[i]) for i, t in enumerate(types))
        )
        return mlir.to_bytecode(module)
