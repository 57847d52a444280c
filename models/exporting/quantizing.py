"""Chooses the weights that an export quantises."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Shard
from hloserve.hlo_tools.finite import FiniteCheck
from hloserve.hlo_tools.formats import Format, format_named
from hloserve.models.checkpoints.tensors import ComputedTensor, FileTensor, array_of
from hloserve.models.flax_nnx import nnx
from hloserve.models.layers.basic import Embedding, Linear
from hloserve.models.layers.feed_forward import Experts

Refit = Callable[[str, np.ndarray], None]  # overwrites a named weight's rounded int4 rows


@dataclass(frozen=True)
class Quantizer:
    name: str  # of a format
    round: Callable[[np.ndarray, str], np.ndarray]  # from a matrix and a format's name to its rows
    calibrate: Callable[[], Refit | None] = lambda: None

    def apply(self, model: nnx.Module, tensors: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
        if any(tensor.format for tensor in tensors.values()):
            raise HloserveError(
                f"quantization is {self.name}, but the weights are already quantised, and are "
                "exported as they are; leave it out"
            )
        refit = self.calibrate()
        return dict(tensors) | {
            name: self._quantized(name, tensors[name], format, refit)
            for name, format in self._choices(model)
            if tensors[name].shape[-1] % format.block == 0
        }

    def _choices(self, model: nnx.Module) -> Iterator[tuple[str, Format]]:
        """As in `quantize_weights`, tables and the head get 8 bits, and routers keep theirs."""
        for path, module in nnx.iter_graph(model):
            prefix = ".".join(map(str, path))
            if isinstance(module, Experts):
                names = (f"{prefix}.{each}_proj" for each in ("gate", "up", "down"))
                yield from ((name, format_named(self.name)) for name in names)
            elif isinstance(module, Linear) and module.shard is not Shard.NONE:
                is_end = isinstance(module, Embedding) or module is getattr(model, "lm_head", None)
                yield f"{prefix}.weight", format_named("int8" if is_end else self.name)

    def _quantized(
        self, name: str, tensor: FileTensor, format: Format, refit: Refit | None
    ) -> FileTensor:
        def compute() -> Iterator[np.ndarray]:
            values = array_of(tensor)
            FiniteCheck(None).check(name, values.reshape(-1), tensor.spans[0].path.parent)
            rows = self.round(values.reshape(-1, values.shape[-1]), format.name).reshape(shape)
            if refit and format.name == "int4":
                refit(name, rows)
            yield rows

        shape = format.stored_shape(tensor.shape)
        return ComputedTensor("U8", shape, tensor.spans, compute, format)
